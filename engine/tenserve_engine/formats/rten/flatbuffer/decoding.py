"""Bytes to records, with every offset checked."""

from struct import Struct, unpack_from
from typing import Any

import numpy as np

from tenserve_engine.formats.rten.flatbuffer.layout import (
    I32,
    MAX_DEPTH,
    MAX_TABLES,
    U8,
    U16,
    U32,
    Data,
    Enum,
    Field,
    Member,
    Record,
    Table,
    Text,
    Union,
    Vector,
)

# References may share a target, so a small buffer can describe a vast tree. Honest files share
# little, so decoding stops once it has read this many times the buffer's size.
_MAX_REREADING = 8
_MAX_BYTES_READ = 1 << 27


class DecodeError(Exception):
    """The buffer does not hold what its description says."""


def decode(buffer: memoryview, root: Table) -> Record:
    decoder = _Decoder(buffer)
    return decoder.table(root, decoder.follow(0), depth=1)


class _Decoder:
    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._bytes_left = min(_MAX_REREADING * len(buffer), _MAX_BYTES_READ)
        self._tables_left = MAX_TABLES

    def follow(self, position: int) -> int:
        target: int = position + self._number(U32, position)
        return target

    def table(self, table: Table, position: int, depth: int) -> Record:
        if depth > MAX_DEPTH:
            raise DecodeError(f"tables are nested more than {MAX_DEPTH} deep")
        self._tables_left -= 1
        self._spend(2 * U32.size)
        vtable = position - self._number(I32, position)
        length = self._number(U16, vtable)
        self._check(vtable, length)
        slots = min(max(length - 4, 0) // 2, 2 * len(table.fields))
        offsets = iter(unpack_from(f"<{slots}H", self._buffer, vtable + 4) if slots else ())
        record = {}
        for field in table.fields:
            offset = next(offsets, 0)
            if isinstance(field.kind, Union):
                tag = self._number(U8, position + offset) if offset else 0
                offset = next(offsets, 0)
                item = self._member(field, field.kind, tag, offset and position + offset, depth)
            else:
                item = self._field(field, position + offset, depth) if offset else field.omitted
            if item is None and field.required:
                raise DecodeError(f"the {field.name} of a {table.name} table is missing")
            record[field.name] = item
        return record

    def _member(
        self, field: Field, union: Union, tag: int, position: int, depth: int
    ) -> Member | None:
        if not tag:
            return None
        if tag not in union.members:
            raise DecodeError(f"{tag} is not a known type of {field.name}")
        table = union.members[tag]
        if not position:
            raise DecodeError(f"a {table.name} table is announced but missing")
        return Member(table, self.table(table, self.follow(position), depth + 1))

    def _field(self, field: Field, position: int, depth: int) -> Any:
        match field.kind:
            case Struct() as number:
                return self._number(number, position)
            case Enum(items, storage):
                code = self._number(storage, position)
                if code >= len(items):
                    raise DecodeError(f"{code} is not a known {field.name} code")
                return items[code]
            case Table() as table:
                return self.table(table, self.follow(position), depth + 1)
            case Text():
                start, count = self._vector(position, 1)
                self._spend(count)
                try:
                    return str(self._buffer[start : start + count], "utf-8")
                except UnicodeDecodeError:
                    raise DecodeError(f"the {field.name} at byte {start} is not UTF-8") from None
            case Data(dtype):
                start, count = self._vector(position, dtype.itemsize)
                return np.frombuffer(self._buffer, dtype, count, start)
            case Vector(Table() as table):
                start, count = self._vector(position, U32.size)
                references = range(start, start + count * U32.size, U32.size)
                return tuple(self.table(table, self.follow(at), depth + 1) for at in references)
            case Vector(Struct() as number):
                start, count = self._vector(position, number.size)
                self._spend(count * number.size)
                return unpack_from(f"<{count}{number.format[1]}", self._buffer, start)

    def _vector(self, position: int, item_size: int) -> tuple[int, int]:
        """Where the items start, and their count."""
        prefix = self.follow(position)
        count = self._number(U32, prefix)
        self._check(prefix + U32.size, count * item_size)
        return prefix + U32.size, count

    def _number(self, number: Struct, position: int) -> Any:
        self._check(position, number.size)
        return number.unpack_from(self._buffer, position)[0]

    def _check(self, start: int, length: int) -> None:
        if start < 0 or start + length > len(self._buffer):
            raise DecodeError(
                f"an offset leads to bytes {start} to {start + length}, "
                f"outside the {len(self._buffer)} bytes of the model"
            )

    def _spend(self, length: int) -> None:
        self._bytes_left -= length
        if self._bytes_left < 0 or self._tables_left < 0:
            raise DecodeError("it describes a graph that is too large, or far larger than itself")
