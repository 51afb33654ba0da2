"""Parses a model without copying its weights.

protobuf copies all that it parses, and stops at 2 GiB. So this walks the wire format just far
enough to find each large block of tensor data, puts a short token in its place, and gives the
small remainder to onnx's own parser.
"""

import os
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import MAX_DEPTH, MAX_NODES, TOO_DEEP, TOO_LARGE

_LARGE = 4096
_MAX_REMAINDER = 2**31 - 1
_DAMAGED = "the ONNX file is damaged"

_VARINT, _FIXED64, _BLOCK, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = 9
_DATA_FIELDS = {4: "float_data", _RAW_DATA: "raw_data", 10: "double_data"}

# The fields of each message that lead to tensors, and the messages that they hold.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
# A message with more fields than this is a list of numbers or strings, which protobuf reads faster.
_FIELDS_WALKED = {"graph": 3 * MAX_NODES, "function": 3 * MAX_NODES, "model": 10_000}
_FEW_FIELDS = 128


class Payload(NamedTuple):
    """Tensor data left in the file. Its token is in the tensor's `raw_data`."""

    field: str
    data: memoryview


class _Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    content: int
    end: int


def looks_like_onnx(buffer: memoryview) -> bool:
    """Whether the file starts as a model does, though it may be damaged further on."""
    expected = ModelProto.DESCRIPTOR.fields_by_number
    try:
        for field in islice(_fields(buffer, 0, len(buffer)), 2):
            known = expected.get(field.number)
            if known is None:
                return False
            if field.wire_type != (_VARINT if known.type == known.TYPE_INT64 else _BLOCK):
                return False
    except LoadError:
        # Every writer puts the IR version first. In a FlatBuffer, the second byte is zero.
        return len(buffer) > 1 and buffer[0] == 0x08 and 0 < buffer[1] < 0x40
    return True


def parse(buffer: memoryview) -> tuple[ModelProto, dict[bytes, Payload]]:
    """The model, and the data that its tokens stand for."""
    walker = _Walker(buffer, _LARGE)
    pieces = walker.slim("model", 0, len(buffer), depth=0)
    if sum(map(len, pieces)) > _MAX_REMAINDER:
        raise LoadError("apart from raw tensor data, the file holds more than 2 GiB")
    try:
        return ModelProto.FromString(b"".join(pieces)), walker.payloads
    except (DecodeError, UnicodeDecodeError) as error:
        # protobuf may not say why, so look for the cause in the small messages too.
        _Walker(buffer, 0).slim("model", 0, len(buffer), depth=0)
        raise LoadError(f"{_DAMAGED}: {error}") from error


class _Walker:
    """Enters the messages of at least `least_size` bytes, and leaves the rest to protobuf."""

    def __init__(self, buffer: memoryview, least_size: int) -> None:
        self.payloads: dict[bytes, Payload] = {}
        self._buffer, self._least_size = buffer, least_size
        self._nodes = 0

    def slim(self, message: str, start: int, end: int, depth: int) -> list[memoryview | bytes]:
        """The message between these offsets, in pieces, without its large tensor data."""
        if depth > MAX_DEPTH + 1:
            raise LoadError(TOO_DEEP)
        walked = _FIELDS_WALKED.get(message, _FEW_FIELDS)
        fields = islice(_fields(self._buffer, start, end), walked)
        if message == "tensor":
            return self._slim_tensor([f for f in fields if f.number in _DATA_FIELDS], start, end)
        pieces: list[memoryview | bytes] = []
        for field in fields:
            child = _CHILDREN[message].get(field.number)
            self._nodes += child == "node"
            if self._nodes > MAX_NODES:  # Now, before protobuf spends memory on them.
                raise LoadError(TOO_LARGE)
            if child and field.end - field.content >= self._least_size:
                inner = self.slim(child, field.content, field.end, depth + (child == "graph"))
                header = _block_header(field.number, sum(map(len, inner)))
                pieces += [self._buffer[start : field.start], header, *inner]
                start = field.end
        return [*pieces, self._buffer[start:end]]

    def _slim_tensor(self, data: list[_Field], start: int, end: int) -> list[memoryview | bytes]:
        if len(data) != 1 or data[0].end - data[0].content < _LARGE:
            return [self._buffer[start:end]]
        field = data[0]
        token = os.urandom(16)  # Random, so that no real data can be taken for it.
        self.payloads[token] = Payload(
            _DATA_FIELDS[field.number], self._buffer[field.content : field.end]
        )
        stand_in = _block_header(_RAW_DATA, len(token)) + token
        return [self._buffer[start : field.start], stand_in, self._buffer[field.end : end]]


def _fields(buffer: memoryview, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        start = position
        tag, content = _read_varint(buffer, position)
        wire_type = tag & 7
        if tag >> 3 == 0 or wire_type not in (_VARINT, _FIXED64, _BLOCK, _FIXED32):
            raise LoadError(f"{_DAMAGED}: byte {start} does not start a field")
        if wire_type == _BLOCK:
            size, content = _read_varint(buffer, content)
            position = content + size
        elif wire_type == _VARINT:
            position = _read_varint(buffer, content)[1]
        else:
            position = content + (8 if wire_type == _FIXED64 else 4)
        if position > end:
            if end == len(buffer):
                raise _truncated(buffer, position)
            raise LoadError(f"{_DAMAGED}: the field at byte {start} overruns its message")
        yield _Field(tag >> 3, wire_type, start, content, position)


def _read_varint(buffer: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        if position >= len(buffer):
            raise _truncated(buffer, position + 1)
        byte = buffer[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise LoadError(f"{_DAMAGED}: the number before byte {position} is too long")


def _block_header(number: int, size: int) -> bytes:
    header = bytearray()
    for value in (number << 3 | _BLOCK, size):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)


def _truncated(buffer: memoryview, needed: int) -> LoadError:
    return LoadError(
        f"the file is truncated: it has {len(buffer):,} bytes of at least {needed:,}; "
        "download or copy it again"
    )
