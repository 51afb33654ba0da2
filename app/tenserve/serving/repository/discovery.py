"""Finds model files, and gives each a name and a version."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from tenserve.errors import SetupError
from tenserve.serving.repository import hub

DEMO = Path(__file__).parents[2] / "demo"

_SUFFIXES = (".onnx", ".rten")
_COMPANIONS = ("data", ".bin", "weight", "weights", "labels.txt")
_MAX_DEPTH = 4


@dataclass(frozen=True, slots=True)
class Source:
    """A file or folder to serve, with the name that the user gave it, if any."""

    path: Path
    name: str | None = None


@dataclass(frozen=True, slots=True)
class ModelFile:
    name: str
    version: int
    path: Path

    @property
    def folders(self) -> list[Path]:
        """Where its configuration may lie: beside it, and up to the folder that names it."""
        parents = list(self.path.parents)
        return parents[: _inner_folder_count(self.path) + 1]

    def fingerprint(self) -> frozenset[tuple[object, ...]]:
        """Changes when the file, its external data, its configuration or its labels do."""
        marks = set()
        for folder in self.folders:
            for entry in _entries(folder):
                if self._goes_with(entry.name):
                    try:
                        s = entry.stat()
                    except OSError:
                        continue
                    if entry.is_file():
                        marks.add((entry.path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
        return frozenset(marks)

    def _goes_with(self, name: str) -> bool:
        if name.lower().endswith(_SUFFIXES) or name.startswith("."):
            return name == self.path.name
        stem = self.path.stem
        return name.startswith(f"{stem}.") or (stem == "model" and name.endswith(_COMPANIONS))


def resolve(argument: str) -> Source:
    """`PATH` or `NAME=PATH`, where an `hf://` address is fetched."""
    name, equals, rest = argument.partition("=")
    named = bool(equals and name) and "/" not in name and not os.path.lexists(argument)
    location = rest if named else argument
    if location.startswith(hub.SCHEME):
        path, address = hub.fetch(location)
        return Source(path, name if named else name_of(address))
    # Links stay unresolved: their names are the ones that users chose, and they may be repointed.
    path = Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111
    if not location or not os.path.exists(path):  # noqa: PTH110
        raise SetupError(f"there is no file or folder {location!r}")
    return Source(path, name if named else None)


def name_of(path: PurePath) -> str:
    """The file's name or, for `model.*`, the nearest folder that is not a number or `onnx`."""
    folders = path.parent.parts[::-1][_inner_folder_count(path) :]
    return folders[0] if path.stem == "model" and folders and folders[0] != "/" else path.stem


def discover(sources: Iterable[Source]) -> dict[str, list[ModelFile]]:
    """The files of each model, oldest version first."""
    found: dict[str, list[ModelFile]] = {}
    for source in sources:
        for path in _model_paths(source):
            file = ModelFile(source.name or name_of(path), _version_of(path), path)
            if file not in found.setdefault(file.name, []):
                found[file.name].append(file)
    return {name: sorted(files, key=lambda file: file.version) for name, files in found.items()}


def check_names(files: list[ModelFile]) -> None:
    """Refuse the files of one name unless each can have an address of its own."""
    by_version: dict[int, ModelFile] = {}
    for file in files:
        other = by_version.setdefault(file.version, file)
        if other is not file:
            raise SetupError(
                f"{other.path} and {file.path} would both be named {file.name!r}; "
                "name them yourself, as NAME=PATH"
            )
        if file.name in ("stats", ".", "..") or not file.name.isprintable():
            raise SetupError(f"a model cannot be named {file.name!r}; serve it as NAME=PATH")


def _model_paths(source: Source) -> list[Path]:
    if not source.path.is_dir():
        return [source.path] if source.path.exists() else []
    paths = list(_walk(source.path, _MAX_DEPTH))
    main = [path for path in paths if path.stem == "model"]
    return main if source.name and main else paths


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in _entries(folder):
        path = Path(entry.path)
        if entry.name.startswith("."):
            continue
        if os.path.isdir(path):  # noqa: PTH112
            yield from _walk(path, depth - 1) if depth else ()
        elif entry.name.lower().endswith(_SUFFIXES):
            yield path


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []


def _inner_folder_count(path: PurePath) -> int:
    """How many of the folders around a `model.*` say nothing of its name."""
    if path.stem != "model":
        return 0
    names = path.parent.parts[::-1]
    inner = (name.isdecimal() or name in ("onnx", "model.onnx") for name in names)
    return [*inner, False].index(False)


def _version_of(path: Path) -> int:
    inner = path.parent.parts[::-1][: _inner_folder_count(path)]
    return next((int(name) for name in inner if name.isdecimal()), 1)
