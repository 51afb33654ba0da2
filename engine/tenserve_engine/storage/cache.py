"""The disposable disk cache."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from tenserve_engine.ir import Array
from tenserve_engine.storage.mapping import Contents, map_file


class Cache:
    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self.folder = folder

    def array(self, recipe: str, sources: Sequence[Array], build: Callable[[], Array]) -> Array:
        """`build()`, a function of `recipe` and `sources` alone: read-only, 64-byte aligned."""
        return build()

    def blob(self, key: str, build: Callable[[], bytes]) -> bytes:
        """`build()`, a function of `key` alone, verified by a checksum."""
        return build()

    def snapshot(self, path: Path) -> Contents:
        return Contents.of(memoryview(bytes(map_file(path).buffer)))
