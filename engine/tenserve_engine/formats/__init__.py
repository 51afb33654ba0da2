"""Model files to and from the IR. Protobuf and FlatBuffers messages stop here."""

from os import PathLike

from tenserve_engine.ir import Source
from tenserve_engine.storage.cache import Cache


def read_model(model: str | PathLike[str] | bytes, snapshots: Cache | None = None) -> Source:
    """Map a model of either format; with `snapshots`, map private copies of its files."""
    raise NotImplementedError
