"""Finds model files, and notices when they or the files that go with them change."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tenserve.errors import SetupError
from tenserve.serving.repository.naming import Claim, ModelFile, assign_names
from tenserve.serving.repository.sources import Source
from tenserve.serving.repository.text_files import TRITON_CONFIG, read_text
from tenserve.tasks.folder import side_files_in, side_folders

DEMO = Path(__file__).parents[2] / "demo"

Fingerprint = frozenset[tuple[str, int, int, int, int]]
"""The path, size, modification time, inode and change time of each of a model's files."""

_SUFFIXES = (".onnx", ".rten")
_COMPANIONS = ("data", ".bin", "weight", "weights", "labels.txt")
_MAX_DEPTH = 4
_STEPS = re.compile(r"^\s*(\[\[steps\]\]|steps\s*=).*?\bmodel\s*=", re.MULTILINE | re.DOTALL)


def discover(
    sources: Iterable[Source], numbered: Collection[str] = ()
) -> dict[str, list[ModelFile]]:
    """The files of each model, oldest version first. `assign_names` explains `numbered`."""
    return assign_names((claim for source in sources for claim in _claims(source)), numbered)


class Listing:
    """A cache of folders' contents, so that each is read once however many models it holds."""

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
                    if entry.name.endswith(".txt"):
                        by_start[".txt"].append(entry.name)
                    if entry.name.endswith(_COMPANIONS):
                        by_start[""].append(entry.name)
        names = self._folders[folder]
        yield model.name
        if TRITON_CONFIG in names.get("config", ()):
            yield from (TRITON_CONFIG, "model.toml", *names.get(".txt", ()))
        alike = names.get(model.name.partition(".")[0], ())
        yield from (name for name in alike if name.startswith(f"{model.stem}."))
        if model.stem == "model":
            yield from names.get("", ())


def _claims(source: Source) -> list[Claim]:
    if source.path.is_dir():
        found = sorted(_walk(source.path, _MAX_DEPTH))
        paths = [path for path in found if path.suffix.lower() in _SUFFIXES or _is_pipeline(path)]
        main = [path for path in paths if path.stem == "model"]
        paths = main if source.name and main else paths
    else:
        found = paths = [source.path] if source.path.exists() else []
    by_folder = defaultdict[Path, list[Path]](list)
    for path in paths:
        by_folder[side_folders(path)[-1]].append(path)
    claims = []
    for folder in sorted({*by_folder, *(p.parent for p in found if p.name == TRITON_CONFIG)}):
        if os.path.isfile(folder / TRITON_CONFIG):  # noqa: PTH113
            claims += _triton_claims(folder, by_folder[folder], source)
        else:
            claims += [Claim(path, source.name) for path in by_folder[folder]]
    return claims


def _triton_claims(folder: Path, paths: list[Path], source: Source) -> list[Claim]:
    """The model that a folder's `config.pbtxt` describes, and other files as themselves."""
    from tenserve.serving.repository import triton

    try:
        main = triton.model_files(triton.parse(folder / TRITON_CONFIG), paths)
    except SetupError:
        # Its load will give the reason.
        main = [path for path in paths if path.stem == "model"]
    name = source.name or folder.name
    claims = [Claim(path, source.name if path.stem == "model" else name, True) for path in main]
    if not main and folder.is_relative_to(source.path):
        versions = [int(entry.name) for entry in _entries(folder) if entry.name.isdecimal()]
        claims = [Claim(folder / TRITON_CONFIG, name, True, version) for version in versions or [1]]
    others = (path for path in paths if path not in main and (path.stem != "model" or not claims))
    return claims + [Claim(path, source.name) for path in others]


def _is_pipeline(path: Path) -> bool:
    with suppress(OSError, SetupError):
        return path.suffix == ".toml" and bool(_STEPS.search(read_text(path)))
    return False


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(Path(entry.path), depth - 1) if depth else ()
        elif entry.name.lower().endswith((*_SUFFIXES, ".toml")) or entry.name == TRITON_CONFIG:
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
