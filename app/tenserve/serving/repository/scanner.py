"""The places where the server looks for models."""

import logging
from collections.abc import Collection

from tenserve.serving.repository.discovery import DEMO, discover
from tenserve.serving.repository.naming import ModelFile, plain_name
from tenserve.serving.repository.sources import Source, is_remote, resolve
from tenserve.settings import Settings

_log = logging.getLogger(__name__)


class Scanner:
    """Looks through the given paths, or else the default folder, or else the demo."""

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError` if a path is missing."""
        self._remote = [argument for argument in settings.models if is_remote(argument)]
        self._sources = [resolve(each) for each in settings.models if each not in self._remote]
        self._empty_default: Source | None = None
        """The default folder, for as long as the demo is served in its place."""
        self._said: set[str] = set()
        if not settings.models:
            self._sources = [Source(DEMO)]
            if folder := settings.default_models:
                self._empty_default = Source(folder.absolute())

    def __str__(self) -> str:
        return ", ".join(str(source.path) for source in self._sources)

    @property
    def must_fetch(self) -> bool:
        return bool(self._remote)

    def fetch(self) -> dict[str, list[ModelFile]]:
        """Download what the hub addresses name, and scan."""
        self._sources = [*self._sources, *map(resolve, self._remote)]
        found = self.scan()
        self._remote = []
        return found

    def scan(self, numbered: Collection[str] = ()) -> dict[str, list[ModelFile]]:
        if (default := self._empty_default) and default.path.is_dir() and discover([default]):
            self._sources, self._empty_default = [default], None
        found = discover(self._sources, numbered)
        if self._sources == [Source(DEMO)]:
            self._say_once(logging.INFO, "no model was given, so the demo is served")
        given = {source.name for source in self._sources}
        for name, (file, *_) in found.items():
            if file.is_tritons:
                self._say_once(
                    logging.INFO, "config.pbtxt files are read; a TOML file wins over them"
                )
            elif name not in given and name != plain_name(file.path):
                self._say_once(
                    logging.WARNING,
                    f"{file.path} is served as {name!r}, since its own name is taken; "
                    "NAME=PATH gives it another",
                )
        return found

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.log(level, "%s", message)
