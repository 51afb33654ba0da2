"""Reads a mapped `.rten` file of either container version."""

from collections.abc import Callable

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import assemble
from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer.decoding import DecodeError, decode
from tenserve_engine.formats.rten.flatbuffer.layout import Table
from tenserve_engine.formats.rten.reading.drafts import Drafter
from tenserve_engine.formats.rten.reading.widening import widen_integers
from tenserve_engine.ir import Source

_VERSION_ONLY = Table("Model", schema.MODEL.fields[0])


def looks_like_rten(buffer: memoryview) -> bool:
    """Version 1 has no magic, so it is known by a root table with the right schema version."""
    if buffer[: len(schema.MAGIC)] == schema.MAGIC:
        return True
    try:
        return bool(decode(buffer, _VERSION_ONLY)["schema_version"] == schema.SCHEMA_VERSION)
    except DecodeError:
        return False


def read_rten(buffer: memoryview, sha256: Callable[[], str]) -> Source:
    """The model as ordinary IR, whose weights are views of the buffer."""
    tables, tensors = _sections(buffer)
    try:
        model = decode(tables, schema.MODEL)
    except DecodeError as error:
        raise LoadError(f"the RTen model is damaged, cut short or too new: {error}") from None
    if model["schema_version"] != schema.SCHEMA_VERSION:
        raise LoadError(
            f"RTen schema version {model['schema_version']} is not supported, "
            f"only {schema.SCHEMA_VERSION}"
        )
    graph = assemble(Drafter(tensors).graph(model["graph"]))
    if not graph.outputs:
        raise LoadError("the RTen model has no outputs")
    widen_integers(graph)
    metadata = {key: text for key, text in (model["metadata"] or {}).items() if text}
    return Source(
        graph=graph,
        format="rten",
        sha256=sha256,
        opsets={"": schema.OPSET},
        description=metadata.pop("description", ""),
        properties=metadata,
        narrows_integers=True,
    )


def _sections(buffer: memoryview) -> tuple[memoryview, memoryview | None]:
    """The FlatBuffers part and, from version 2, the tensor section."""
    if buffer[: len(schema.MAGIC)] != schema.MAGIC:
        return buffer, None
    if len(buffer) < schema.HEADER.size:
        raise LoadError(f"the RTen header is cut short at {len(buffer)} bytes")
    _, version, start, length, tensors = schema.HEADER.unpack_from(buffer)
    if version != 2:
        raise LoadError(f"RTen container version {version} is not supported in a header, only 2")
    for part, first, last in (("graph", start, start + length), ("tensors", tensors, tensors)):
        if first < schema.HEADER.size or last > len(buffer):
            raise LoadError(
                f"the RTen header puts the {part} at offsets {first} to {last}, but the file's "
                f"contents run from {schema.HEADER.size} to {len(buffer)}; it may be cut short"
            )
    return buffer[start : start + length], buffer[tensors:]
