"""Protobuf messages from tables of fields, in a pool of their own.

The default pool would clash with any other package that defines the same messages.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
PACKAGE = "inference"

_FIELD = re.compile(r"(\d+) (?:map<(\w+), (\w+)>|(\w+)(\[\])?) (\w+)")
_Field = descriptor_pb2.FieldDescriptorProto


def describe_file(
    name: str, messages: Mapping[str, str], enums: Mapping[str, Sequence[str]]
) -> descriptor_pb2.FileDescriptorProto:
    """A message is its fields, as in `1 string name; 2 int64[] dims; 3 map<string, Other> more`.

    The syntax is proto2, which is the same on the wire but tells 0 from an absent field.
    """
    file = descriptor_pb2.FileDescriptorProto(name=name, package=PACKAGE, syntax="proto2")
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
                _add_field(entry, 1, key, "key")
                _add_field(entry, 2, value, "value")
                kind = f"{message_name}.{entry.name}"
            _add_field(message, int(number), kind, field, is_repeated=bool(key or repeated))
    return file


def message_class(name: str) -> Any:
    """The class of a message whose file has been added to the pool."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{PACKAGE}.{name}"))


def _add_field(
    message: descriptor_pb2.DescriptorProto,
    number: int,
    kind: str,
    name: str,
    *,
    is_repeated: bool = False,
) -> None:
    label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if not kind.islower():
        field.type_name = f".{PACKAGE}.{kind}"
        return
    field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if is_repeated and kind not in ("string", "bytes"):
        field.options.packed = True
