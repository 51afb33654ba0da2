"""Model files to and from the IR. Protobuf and FlatBuffers messages stop here."""

from os import PathLike
from pathlib import Path

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.impostors import describe_impostor
from tenserve_engine.formats.onnx.external import ExternalData
from tenserve_engine.formats.onnx.reader import read_onnx
from tenserve_engine.formats.onnx.wire import looks_like_onnx
from tenserve_engine.ir import Source
from tenserve_engine.messages import one_line
from tenserve_engine.storage.cache import Cache
from tenserve_engine.storage.mapping import Contents, map_file


def read_model(
    model: str | PathLike[str] | bytes | bytearray | memoryview, snapshots: Cache | None = None
) -> Source:
    """Map a model of either format; with `snapshots`, map private copies of its files."""
    open_file = map_file if snapshots is None else snapshots.snapshot
    path = None
    try:
        if isinstance(model, bytes | bytearray | memoryview):
            # bytes() copies only a buffer that its owner could still change.
            contents = Contents.of(memoryview(bytes(model)))
        else:
            path = Path(model)
            try:
                contents = open_file(path)
            except (OSError, ValueError) as error:
                raise LoadError(getattr(error, "strerror", None) or str(error)) from error
        return _read(contents, ExternalData(path, open_file))
    except LoadError as error:
        error.args = (one_line(f"cannot load {path or 'the model'}: {error}"),)
        raise


def _read(contents: Contents, external: ExternalData) -> Source:
    buffer = contents.buffer
    impostor = describe_impostor(buffer)
    if impostor:
        raise LoadError(impostor)
    if looks_like_onnx(buffer):
        return read_onnx(contents, external)

    from tenserve_engine.formats.rten.reader import looks_like_rten, read_rten

    if looks_like_rten(buffer):
        return read_rten(buffer, contents.sha256)
    raise LoadError(f"this is not an ONNX or RTen model; it starts with {bytes(buffer[:12])!r}")
