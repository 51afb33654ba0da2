"""Every version that the repository knows, and which of them answers to an address."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

from tenserve.errors import NotFound, ServiceError, Unavailable
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.entries import Entry, State
from tenserve.serving.repository.naming import ModelFile

T = TypeVar("T")


class Catalog:
    """Entries by name and version. A name from a request is only ever a key, never a path."""

    def __init__(self) -> None:
        self.by_name: dict[str, dict[int, Entry]] = {}
        self.defaults: dict[str, ServedModel] = {}
        """The version of each model that answers when none is named, if it is loaded."""
        self.is_incomplete = False
        """Whether downloads may yet bring more names."""
        self._aliases: dict[str, str] = {}
        self._pinned: dict[str, str] = {}
        """The `default_version` of each model that has one."""

    def find(self, name: str, version: str | None = None) -> tuple[str, int, Entry]:
        """The version that answers to an address, loaded or not. Raises if none can."""
        name = self.canonical(name)
        if name not in self.by_name:
            if self.is_incomplete:
                raise Unavailable("the models are still being downloaded")
            raise NotFound(f"there is no model {name!r:.200}")
        entries = selected(name, self.by_name[name], version or self._pinned.get(name))
        if able := [(number, entry) for number, entry in entries if entry.can_answer]:
            return name, *able[-1]
        if any(entry.state is State.LOADING for _, entry in entries):
            raise Unavailable(f"model {name!r} is still loading")
        raise NotFound(f"model {name!r} is unavailable: {entries[-1][1].reason}")

    def names(self) -> list[str]:
        """The models that can answer."""
        return [name for name in sorted(self.by_name) if self.versions(name)]

    def versions(self, name: str) -> list[int]:
        return [number for _, number, entry in self.entries(name) if entry.can_answer]

    def entries(self, name: str | None = None) -> Iterator[tuple[str, int, Entry]]:
        for known in sorted(self.by_name) if name is None else [name]:
            for number, entry in sorted(self.by_name.get(known, {}).items()):
                yield known, number, entry

    def models(self, name: str | None = None) -> list[ServedModel]:
        return [entry.model for _, _, entry in self.entries(name) if entry.model]

    def has_failures(self) -> bool:
        """Whether a version failed to load, and no older one that was serving stands in for it."""
        return any(
            entry.error and not entry.model and (entry.is_required or not self.versions(name))
            for name, _, entry in self.entries()
        )

    def is_off(self, name: str) -> bool:
        """Whether a model was unloaded by request, so that only a request may load it."""
        states = {entry.state for _, _, entry in self.entries(name)}
        return State.UNLOADED in states and not self.versions(name)

    def canonical(self, name: str) -> str:
        return name if name in self.by_name else self._aliases.get(name, name)

    def note_aliases(self, found: Mapping[str, list[ModelFile]]) -> None:
        """A model keeps the names that it was loaded with, whatever appears beside it."""
        files = [*(files[0] for files in found.values()), *(model.file for model in self.models())]
        self._aliases = {alias: file.name for file in files for alias in file.aliases}

    def pin(self, name: str, version: int | None) -> None:
        """Send a model's traffic to its `default_version`, but never away from one that answers."""
        able = self.versions(name)
        if version is None:
            self._pinned.pop(name, None)
        elif version in able or not able:
            self._pinned[name] = str(version)
        else:
            self._pinned.setdefault(name, str(able[-1]))
        self.choose_default(name)

    def choose_default(self, name: str) -> None:
        self.defaults.pop(name, None)
        with suppress(ServiceError):
            if model := self.find(name)[2].model:
                self.defaults[name] = model

    def forget(self, name: str) -> None:
        del self.by_name[name]
        self._pinned.pop(name, None)


def selected(name: str, versions: dict[int, T], version: str | None) -> list[tuple[int, T]]:
    """All versions in order, or the one that is named."""
    selected = [(n, versions[n]) for n in sorted(versions) if version in (None, str(n))]
    if not selected:
        raise NotFound(f"model {name!r} has no version {version!r:.200}")
    return selected
