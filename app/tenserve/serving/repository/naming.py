"""The name and version under which each model file is served."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tenserve.tasks.folder import side_folders

# `/v2/models/stats` is a route of its own, and clients drop dots from a path.
_RESERVED = ("stats", ".", "..")
_HUB_CACHE_FOLDER = re.compile(r"models--(.+?)--(.+)")
_MAX_QUALIFIERS = 8
# Of the files that optimum writes for one decoder, the first of these stands for the folder.
_MAIN_FILES = ("decoder_model_merged", "decoder_model")


@dataclass(frozen=True, slots=True)
class ModelFile:
    name: str
    version: int
    path: Path
    aliases: tuple[str, ...] = field(default=(), compare=False)
    """Other names that it answers to, such as its folder's."""
    is_tritons: bool = False
    """Whether a `config.pbtxt` describes it. If it has no model file, `path` is that one."""

    @property
    def folders(self) -> list[Path]:
        """Where its configuration may lie: beside it, and up to the folder that names it."""
        return side_folders(self.path)


class Claim(NamedTuple):
    """A model file, and the name that the user gave it or its folder."""

    path: Path
    given: str | None
    is_tritons: bool = False
    version: int | None = None
    """Its version, if its path does not show that."""


def assign_names(claims: Iterable[Claim], numbered: Collection[str]) -> dict[str, list[ModelFile]]:
    """The files of each model, oldest version first. Files whose names clash get longer ones.

    A lone file that is not called `model.*` is version 1, unless its name is among `numbered`.
    """
    models: dict[str, dict[int, Claim]] = {}
    pending = list(dict.fromkeys(claims))
    for naming in _namings():
        groups = defaultdict[str, list[Claim]](list)
        for claim in pending:
            groups[_printable(naming(claim))].append(claim)
        pending = []
        for name, group in groups.items():
            versions = _as_versions(group, name in numbered)
            if versions and name not in models and name not in _RESERVED:
                models[name] = versions
            else:
                pending += group
    aliases = _aliases(models)
    return {
        name: [
            ModelFile(name, n, versions[n].path, aliases[name], versions[n].is_tritons)
            for n in sorted(versions)
        ]
        for name, versions in models.items()
    }


def plain_name(path: Path) -> str:
    """The file's name or, for `model.*`, the nearest folder that is not a number or `onnx`."""
    return _words(path)[-1]


def _namings() -> Iterator[Callable[[Claim], str]]:
    """Ways to name a file, from the plainest to one that no other file can share."""
    yield lambda claim: claim.given or plain_name(claim.path)
    yield partial(_qualified, folders=1)
    yield lambda claim: (claim.given or plain_name(claim.path)) + claim.path.suffix
    yield lambda claim: "-".join(
        [claim.given or plain_name(claim.path), *_inner_folders(claim.path)]
    )
    for folders in range(2, _MAX_QUALIFIERS):
        yield partial(_qualified, folders=folders)
    yield lambda claim: "-".join([*filter(None, [claim.given]), *claim.path.parts[1:]])


def _qualified(claim: Claim, folders: int) -> str:
    words = _words(claim.path)
    return "-".join([claim.given, *words[-folders:]] if claim.given else words[-folders - 1 :])


def _as_versions(group: list[Claim], is_numbered: bool) -> dict[int, Claim] | None:
    """The files as the versions of one model, or None if they cannot be that."""
    if len(group) == 1 and not (
        is_numbered or group[0].is_tritons or group[0].path.stem == "model"
    ):
        return {1: group[0]}
    versions = {claim.version or _version_of(claim.path): claim for claim in group}
    # Files that only happen to share a name are versions of each other only in one folder.
    homes = {_home(claim.path) for claim in group}
    related = len(homes) == 1 or all(claim.given or claim.path.stem == "model" for claim in group)
    return versions if len(versions) == len(group) and related else None


def _aliases(models: dict[str, dict[int, Claim]]) -> dict[str, tuple[str, ...]]:
    """The other names that each model would have, less those that two models would."""
    paths = {claim.path for versions in models.values() for claim in versions.values()}
    wanted = {
        name: {alias for claim in versions.values() for alias in _other_names(claim)}
        for name, versions in models.items()
    }
    for name, versions in models.items():
        for claim in versions.values():
            if _is_secondary(claim.path, paths):
                wanted[name] &= {claim.given or plain_name(claim.path)}
    counts = Counter(alias for names in wanted.values() for alias in names)
    return {
        name: tuple(sorted(alias for alias in names if counts[alias] == 1 and alias not in models))
        for name, names in wanted.items()
    }


def _is_secondary(path: Path, paths: Collection[Path]) -> bool:
    """Whether another file of the same decoder stands for their folder."""
    files = (path.with_stem(stem) for stem in _MAIN_FILES)
    return (
        path.stem.startswith("decoder_") and next(filter(paths.__contains__, files), path) != path
    )


def _other_names(claim: Claim) -> list[str]:
    home = _home(claim.path)
    names = [claim.given or plain_name(claim.path), home.name]
    if claim.is_tritons and claim.version is None:
        names.append(plain_name(claim.path))
    if repository := _hub_repository(home):
        names += [repository[2], f"{repository[1]}/{repository[2]}"]
    return [name for name in names if name]


def _words(path: Path) -> list[str]:
    """The parts of a path that can name a model, the most telling last."""
    home = _home(path)
    words = list(home.parts[1:] if home.is_absolute() else home.parts)
    if repository := _hub_repository(home):
        words.append(repository[2])
    return words if path.stem == "model" and words else [*words, path.stem]


def _hub_repository(folder: Path) -> re.Match[str] | None:
    """The owner and name of a model, if this is one of its commits in the hub's cache."""
    is_commit = folder.parent.name == "snapshots"
    return _HUB_CACHE_FOLDER.fullmatch(folder.parent.parent.name) if is_commit else None


def _home(path: Path) -> Path:
    return side_folders(path)[-1]


def _inner_folders(path: Path) -> list[str]:
    """The folders around a file that say nothing of its name, nearest first."""
    return [folder.name for folder in side_folders(path)[:-1]]


def _version_of(path: Path) -> int:
    return next((int(name) for name in _inner_folders(path) if name.isdecimal()), 1)


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() else "_" for char in name)
