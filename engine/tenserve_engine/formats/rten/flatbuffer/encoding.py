"""Records to bytes, laid out as the standard verifier demands."""

from collections.abc import Iterator
from struct import Struct, pack
from typing import Any

import numpy as np

from tenserve_engine.formats.rten.flatbuffer.layout import (
    I32,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_TABLES,
    U8,
    U16,
    U32,
    Data,
    Enum,
    Record,
    Table,
    Text,
    Union,
    Vector,
)
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.sizes import round_up

TENSOR_ALIGNMENT = 64
_BLOCK_ELEMENTS = 1 << 18


class EncodeError(Exception):
    """The record is past a limit of FlatBuffers."""


def blocks_of(array: Array, dtype: DType) -> Iterator[bytes]:
    """The array's elements as `dtype`, in row-major order, converted a block at a time."""
    blocks: Any = np.nditer(
        array,
        ["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[dtype],
        casting="unsafe",
        order="C",
        buffersize=_BLOCK_ELEMENTS,
    )
    return (block.tobytes() for block in blocks)


class Encoded:
    """A buffer of known `size`. Its arrays come last, and are read only when it is iterated."""

    def __init__(self, root: Table, record: Record) -> None:
        self._head = bytearray(U32.size)
        self._vtables: dict[bytes, int] = {}
        self._table_count = 0
        self._arrays: list[tuple[int, Array, DType]] = []
        self._link(0, root, record, depth=0)

        self.size = len(self._head)
        self._prefixes: list[bytes] = []
        for reference, array, dtype in self._arrays:
            length = array.size * dtype.itemsize
            alignment = TENSOR_ALIGNMENT if length > TENSOR_ALIGNMENT else U32.size
            prefix = round_up(self.size + U32.size, alignment) - U32.size
            if prefix + U32.size + length > MAX_BYTES:
                raise EncodeError("it needs more than 2 GiB, which only version 2 can hold")
            self._point(reference, prefix)
            self._prefixes.append(bytes(prefix - self.size) + U32.pack(array.size))
            self.size = prefix + U32.size + length

    def __iter__(self) -> Iterator[bytes]:
        yield bytes(self._head)
        for prefix, (_, array, dtype) in zip(self._prefixes, self._arrays, strict=True):
            yield prefix
            yield from blocks_of(array, dtype)

    def _link(self, reference: int, kind: Any, item: Any, depth: int) -> None:
        """Append the item, and make the reference lead to it."""
        match kind:
            case Data(dtype):
                self._arrays.append((reference, item, dtype))
            case Table():
                self._point(reference, self._table(kind, item, depth + 1))
            case Text():
                text = item.encode()
                self._point(reference, self._append(U32.pack(len(text)) + text + b"\0"))
            case Vector(Struct() as number):
                numbers = pack(f"<I{len(item)}{number.format[1]}", len(item), *item)
                self._point(reference, self._append(numbers))
            case Vector(Table() as table):
                start = self._append(U32.pack(len(item)) + bytes(U32.size * len(item)))
                self._point(reference, start)
                for index, record in enumerate(item, start=1):
                    self._link(start + U32.size * index, table, record, depth)

    def _table(self, table: Table, record: Record, depth: int) -> int:
        self._table_count += 1
        if depth > MAX_DEPTH or self._table_count > MAX_TABLES:
            raise EncodeError(f"it needs over {MAX_TABLES:,} tables or {MAX_DEPTH} levels of them")
        body = bytearray(I32.size)
        offsets, children = [], []
        alignment = I32.size
        for kind, item in _slots(table, record):
            if item is None:
                offsets.append(0)
                continue
            stored = kind.pack(item) if isinstance(kind, Struct) else bytes(U32.size)
            alignment = max(alignment, len(stored))
            body += bytes(-len(body) % len(stored))
            offsets.append(len(body))
            if not isinstance(kind, Struct):
                children.append((len(body), kind, item))
            body += stored
        vtable = pack(f"<{len(offsets) + 2}H", 2 * len(offsets) + 4, len(body), *offsets)
        if vtable not in self._vtables:
            self._vtables[vtable] = self._append(vtable, U16.size)
        position = self._append(body, alignment)
        I32.pack_into(self._head, position, position - self._vtables[vtable])
        for offset, kind, item in children:
            self._link(position + offset, kind, item, depth)
        return position

    def _append(self, content: bytes | bytearray, alignment: int = U32.size) -> int:
        position = round_up(len(self._head), alignment)
        self._head += bytes(position - len(self._head)) + content
        return position

    def _point(self, reference: int, target: int) -> None:
        U32.pack_into(self._head, reference, target - reference)


def _slots(table: Table, record: Record) -> Iterator[tuple[Any, Any]]:
    """Each slot's kind and content, which is None where nothing need be stored."""
    for field in table.fields:
        kind, item = field.kind, record.get(field.name)
        if isinstance(kind, Union):
            tags = (tag for tag, member in kind.members.items() if item and member is item.table)
            yield U8, next(tags, None)
            yield item or (None, None)
        elif item is None or (field.omitted is not None and item == field.omitted):
            yield kind, None
        elif isinstance(kind, Enum):
            yield kind.storage, kind.items.index(item)
        else:
            yield kind, item
