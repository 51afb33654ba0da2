"""Writes a model as a `.rten` file of either container version."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tenserve_engine.errors import EngineError
from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer.encoding import (
    TENSOR_ALIGNMENT,
    Encoded,
    EncodeError,
    blocks_of,
)
from tenserve_engine.formats.rten.writing.lowering import lowered
from tenserve_engine.formats.rten.writing.records import ModelRecords
from tenserve_engine.ir import Source, TensorType
from tenserve_engine.ir.sizes import round_up
from tenserve_engine.ops import Registry


def write_rten(
    source: Source,
    operators: Registry,
    path: str | os.PathLike[str],
    *,
    version: int = 2,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """The file appears whole or not at all. `metadata` overrides what the source says."""
    if version not in (1, 2):
        raise EngineError(f"the .rten format has versions 1 and 2, not {version!r}")
    described = _metadata(source, metadata or {})
    graph = lowered(source.graph, operators)
    for value, declared in zip(graph.outputs, source.graph.outputs, strict=True):
        if value.producer and isinstance(value.type, TensorType) and declared.shape is not None:
            value.type = TensorType(value.dtype, declared.shape)
    records = ModelRecords(graph, inline=version == 1)
    model = {"schema_version": schema.SCHEMA_VERSION, "graph": records.graph, "metadata": described}
    try:
        encoded = Encoded(schema.MODEL, model)
    except EncodeError as error:
        raise EngineError(f"the model is too large for .rten version {version}: {error}") from None
    except UnicodeEncodeError as error:
        raise EngineError(f"{error.object!r} cannot be stored as UTF-8") from None
    try:
        _publish(Path(path), encoded if version == 1 else _container(encoded, records))
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror or error}") from error


def _metadata(source: Source, given: Mapping[str, str]) -> dict[str, str]:
    for key, text in given.items():
        if key not in schema.METADATA_KEYS:
            raise EngineError(
                f"the .rten format has no metadata key {key!r}, "
                f"only {', '.join(schema.METADATA_KEYS)}"
            )
        if not isinstance(text, str):
            raise EngineError(f"metadata {key!r} must be text, not {type(text).__name__}")
    inherited = {**source.properties, "description": source.description}
    if source.format == "onnx":
        inherited["onnx_hash"] = source.sha256()
    return {key: text for key, text in (inherited | dict(given)).items() if text}


def _container(encoded: Encoded, records: ModelRecords) -> Iterator[bytes]:
    position = schema.HEADER.size + encoded.size
    section = round_up(position, TENSOR_ALIGNMENT)
    yield schema.HEADER.pack(schema.MAGIC, 2, schema.HEADER.size, encoded.size, section)
    yield from encoded
    yield bytes(section - position)
    position = 0
    for offset, array, dtype in records.tensors:
        yield bytes(offset - position)
        yield from blocks_of(array, dtype)
        position = offset + array.size * dtype.itemsize


def _publish(path: Path, blocks: Iterable[bytes]) -> None:
    """Renaming also leaves the old file intact for any process that has it mapped."""
    if path.exists() and not path.is_file():
        raise OSError("it exists and is not a regular file")
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
