"""Text in protobuf messages."""

from collections.abc import Iterable

from onnx import StringStringEntryProto


def text(field: str | bytes) -> str:
    """A name or description. protobuf hands over bytes where the file's text is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def properties(entries: Iterable[StringStringEntryProto]) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in entries}
