"""The files, folders and hub addresses that the user asks to serve."""

import os
from dataclasses import dataclass
from pathlib import Path

from tenserve.errors import SetupError
from tenserve.serving.repository import hub


@dataclass(frozen=True, slots=True)
class Source:
    """A file or folder to serve, with the name that the user gave it, if any."""

    path: Path
    name: str | None = None


def is_remote(argument: str) -> bool:
    """Whether resolving an argument takes a download. Raises `SetupError` for a bad address."""
    _, location = _split(argument)
    return location.startswith(hub.SCHEME) and bool(hub.Address.parse(location))


def resolve(argument: str) -> Source:
    """`PATH` or `NAME=PATH`, where an `hf://` address is fetched."""
    name, location = _split(argument)
    if location.startswith(hub.SCHEME):
        return Source(hub.fetch(hub.Address.parse(location)), name)
    # Links stay unresolved: their names are the ones that users chose, and they may be repointed.
    path = Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111
    if not location or not os.path.exists(path):  # noqa: PTH110
        raise SetupError(f"there is no file or folder {location!r}")
    return Source(path, name)


def _split(argument: str) -> tuple[str | None, str]:
    name, equals, rest = argument.partition("=")
    if equals and name and "/" not in name and not os.path.lexists(argument):
        return name, rest
    return None, argument
