"""Protobuf messages from tables of fields, in a pool of their own.

The default pool would clash with any other package that defines the same messages.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

POOL = descriptor_pool.DescriptorPool()
PACKAGE = "inference"

_FIELD = re.compile(r"(\d+) (?:map<(\w+), (\w+)>|(\w+)(\[\])?) (\w+)")
_ONEOF = re.compile(r"\s*oneof (\w+):")
_METHOD = re.compile(r"(\w+)\((stream )?(\w+)\) (stream )?(\w+)")
_Field = descriptor_pb2.FieldDescriptorProto

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 2**14


def describe_file(
    name: str,
    messages: Mapping[str, str],
    enums: Mapping[str, Sequence[str]],
    *,
    package: str = PACKAGE,
    syntax: str = "proto3",
) -> descriptor_pb2.FileDescriptorProto:
    """A .proto file's descriptor, from the fields of each message and the values of each enum.

    Fields are written as `1 string name; 2 int64[] dims; 3 map<string, Other> more`. If they begin
    with `oneof NAME:`, the message holds only one of them.
    """
    file = descriptor_pb2.FileDescriptorProto(name=name, package=package, syntax=syntax)
    for enum_name, values in enums.items():
        enum = file.enum_type.add(name=enum_name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, key, value, kind, repeated, field in _FIELD.findall(fields):
            if key:
                entry = message.nested_type.add(name=f"{field.title().replace('_', '')}Entry")
                entry.options.map_entry = True
                entry.field.extend(
                    [_field(package, 1, key, "key"), _field(package, 2, value, "value")]
                )
                kind = f"{message_name}.{entry.name}"
            message.field.append(
                _field(package, int(number), kind, field, is_repeated=bool(key or repeated))
            )
        if oneof := _ONEOF.match(fields):
            message.oneof_decl.add(name=oneof[1])
            for member in message.field:
                member.oneof_index = 0
    for message in file.message_type:
        for owner in (message, *message.nested_type):
            for member in owner.field:
                if member.type_name.rpartition(".")[2] in enums:
                    member.type = _Field.TYPE_ENUM
    return file


def add_service(
    file: descriptor_pb2.FileDescriptorProto, name: str, methods: Iterable[str]
) -> None:
    """A method is written as `Name(Request) Response`, with `stream` before either if need be."""
    service = file.service.add(name=name)
    for method, reads_many, request, writes_many, response in _METHOD.findall(";".join(methods)):
        service.method.add(
            name=method,
            input_type=f".{file.package}.{request}",
            output_type=f".{file.package}.{response}",
            client_streaming=bool(reads_many),
            server_streaming=bool(writes_many),
        )


@cache
def message_class(name: str, package: str = PACKAGE) -> Any:
    """The class of a message whose file has been added to the pool."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))


def split_field(data: bytes, number: int) -> tuple[bytes, list[memoryview]]:
    """A message without one repeated `bytes` field, and that field's items, which are not copied.

    Raises `DecodeError` if the message is malformed.
    """
    view, others, items, end = memoryview(data), [], [], 0
    for _ in range(_MOST_FIELDS):
        if end >= len(data):
            break
        start = end
        tag, end = _read_varint(data, end)
        if (wire_type := tag & 7) in _FIXED_BYTES:
            end += _FIXED_BYTES[wire_type]
        elif wire_type in (_VARINT, _LENGTH_DELIMITED):
            value, contents = _read_varint(data, end)
            end = contents + (value if wire_type == _LENGTH_DELIMITED else 0)
        else:
            raise DecodeError(f"a field has wire type {wire_type}")
        if tag == number << 3 | _LENGTH_DELIMITED:
            items.append(view[contents:end])
        else:
            others.append(view[start:end])
    if end != len(data):
        raise DecodeError(f"it is cut short, or has more than {_MOST_FIELDS} fields")
    return b"".join(others), items


def join_field(others: bytes, number: int, items: Iterable[bytes | memoryview]) -> bytes:
    """The inverse of `split_field`. Each item is copied once, where protobuf would thrice."""
    tag = _varint(number << 3 | _LENGTH_DELIMITED)
    parts: list[bytes | memoryview] = [others]
    for item in items:
        parts += tag, _varint(len(item)), item
    return b"".join(parts)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number has no end")


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def _field(package: str, number: int, kind: str, name: str, *, is_repeated: bool = False) -> _Field:
    label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
    field = _Field(name=name, number=number, label=label)
    if not kind.islower():
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{package}.{kind}"
        return field
    field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if is_repeated and kind not in ("string", "bytes"):
        field.options.packed = True
    return field
