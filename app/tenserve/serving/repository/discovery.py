"""Finds model files, and notices when they or the files that go with them change."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tenserve.serving.repository.naming import Claim, ModelFile, assign_names
from tenserve.serving.repository.sources import Source
from tenserve.tasks.folder import side_files_in

DEMO = Path(__file__).parents[2] / "demo"

Fingerprint = frozenset[tuple[str, int, int, int, int]]
"""The path, size, modification time, inode and change time of each of a model's files."""

_SUFFIXES = (".onnx", ".rten")
_COMPANIONS = ("data", ".bin", "weight", "weights", "labels.txt")
_MAX_DEPTH = 4


def discover(
    sources: Iterable[Source], numbered: Collection[str] = ()
) -> dict[str, list[ModelFile]]:
    """The files of each model, oldest version first. `assign_names` explains `numbered`."""
    claims = (Claim(path, source.name) for source in sources for path in _model_paths(source))
    return assign_names(claims, numbered)


class Listing:
    """One look at some folders. Each is read once, however many models it holds."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[str]]] = {}
        self._side_files = cache(side_files_in)

    def fingerprint(self, file: ModelFile) -> Fingerprint:
        """A value that changes when the file, its external data, settings or side files do."""
        marks = set()
        for folder in file.folders:
            companions = (folder / name for name in self._companions(file.path, folder))
            for path in (*companions, *self._side_files(folder)):
                with suppress(OSError):
                    if path.is_file():
                        s = path.stat()
                        marks.add((str(path), s.st_size, s.st_mtime_ns, s.st_ino, s.st_ctime_ns))
        return frozenset(marks)

    def _companions(self, model: Path, folder: Path) -> Iterator[str]:
        if folder not in self._folders:
            self._folders[folder] = by_start = defaultdict[str, list[str]](list)
            for entry in _entries(folder):
                if not entry.name.lower().endswith(_SUFFIXES):
                    by_start[entry.name.partition(".")[0]].append(entry.name)
                    if entry.name.endswith(_COMPANIONS):
                        by_start[""].append(entry.name)
        names = self._folders[folder]
        yield model.name
        alike = names.get(model.name.partition(".")[0], ())
        yield from (name for name in alike if name.startswith(f"{model.stem}."))
        if model.stem == "model":
            yield from names.get("", ())


def _model_paths(source: Source) -> list[Path]:
    if not source.path.is_dir():
        return [source.path] if source.path.exists() else []
    paths = sorted(_walk(source.path, _MAX_DEPTH))
    main = [path for path in paths if path.stem == "model"]
    return main if source.name and main else paths


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(Path(entry.path), depth - 1) if depth else ()
        elif entry.name.lower().endswith(_SUFFIXES):
            yield Path(entry.path)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, less the hidden ones; none if it cannot be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith("."))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of links.
        return False
