"""Which models are served, and their loading, reloading and unloading."""

import asyncio
import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from tenserve.errors import InvalidRequest, NotFound, SetupError, Unavailable
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.config import read_config
from tenserve.serving.repository.discovery import (
    DEMO,
    ModelFile,
    Source,
    check_names,
    discover,
    resolve,
)
from tenserve.serving.statistics import Statistics
from tenserve.settings import Settings
from tenserve_engine import EngineError, load

T = TypeVar("T")
State = Literal["READY", "LOADING", "UNAVAILABLE"]

_log = logging.getLogger(__name__)

_NOT_LOADED = "not loaded"
_UNLOADED = "unloaded"
_LEFT_OUT = "left out by its configuration"


@dataclass
class Version:
    """One version's place in the repository, whether or not a model fills it."""

    statistics: Statistics = field(default_factory=Statistics)
    model: ServedModel | None = None
    loading: bool = False
    reason: str = ""
    """Why it is not served or, if it is, why not from the file that is there now."""
    fingerprint: Hashable = None
    """That of the files that were last tried."""

    @property
    def failed(self) -> bool:
        return self.reason not in ("", _NOT_LOADED, _UNLOADED, _LEFT_OUT)

    @property
    def state(self) -> State:
        return "READY" if self.model else "LOADING" if self.loading else "UNAVAILABLE"


class Repository:
    """Files are found by looking through the sources. A name from a request is only ever a key."""

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError` if a source is missing, or if two models would share a name."""
        self._settings = settings
        self._sources = _sources(settings)
        self._found = discover(self._sources)
        self._versions = defaultdict[str, dict[int, Version]](dict)
        self._latest: dict[str, ServedModel] = {}
        self._tried: dict[str, Hashable] = {}
        """The fingerprints of each model's files when they were last tried."""
        self._unloaded: set[str] = set()
        self._changing = asyncio.Lock()
        self._loader = ThreadPoolExecutor(1, "tenserve-load")
        self.ready = False
        """Whether every model that was there at the start has had its turn."""
        self.busy = False
        """Whether the loading thread is at work."""

        if not self._found and not settings.watch:
            places = ", ".join(str(source.path) for source in self._sources)
            raise SetupError(f"there is no .onnx or .rten file in {places}")
        for name, files in self._found.items():
            check_names(files)
            self._versions[name] = {file.version: Version(loading=True) for file in files}
        folders = (f for files in self._found.values() for file in files for f in file.folders)
        if ignored := next((f for f in folders if (f / "config.pbtxt").exists()), None):
            _log.warning(
                "config.pbtxt files, such as the one in %s, are not read: signatures come from "
                "the models, and settings from model.toml",
                ignored,
            )

    def get(self, name: str, version: str | None = None) -> ServedModel:
        if version is None and (model := self._latest.get(name)):
            return model
        if name not in self._versions:
            raise NotFound(f"there is no model {name!r:.200}")
        entries = [e for v, e in self._versions[name].items() if version in (None, str(v))]
        if not entries:
            raise NotFound(f"model {name!r} has no version {version!r:.200}")
        if entries[-1].model:
            return entries[-1].model
        if any(entry.loading for entry in entries):
            raise Unavailable(f"model {name!r} is still loading")
        raise NotFound(f"model {name!r} is unavailable: {entries[-1].reason}")

    def versions(self, name: str | None = None) -> Iterator[tuple[str, int, Version]]:
        for known in sorted(self._versions) if name is None else [name]:
            for number, entry in sorted(self._versions.get(known, {}).items()):
                yield known, number, entry

    def models(self, name: str | None = None) -> list[ServedModel]:
        return [entry.model for _, _, entry in self.versions(name) if entry.model]

    async def load_all(self) -> None:
        """Give every model its turn. Raises `SetupError` if none loads and none can come later."""
        async with self._changing:
            for name in self._found:
                await self._refresh(name, only_changed=False)
        if not self._latest and not self._settings.watch:
            raise SetupError("no model could be loaded")
        self.ready = True

    async def index(self) -> list[tuple[str, int, Version]]:
        """All that is served, and all that the sources hold at this moment."""
        found = await asyncio.to_thread(discover, self._sources)
        entries = {
            (name, file.version): Version(reason=_NOT_LOADED)
            for name, files in found.items()
            for file in files
        }
        for name, number, entry in self.versions():
            if entry.model or (name, number) in entries:
                entries[name, number] = entry
        return [(name, number, entries[name, number]) for name, number in sorted(entries)]

    async def load(self, name: str) -> None:
        """Load or reload a model. If that fails, what was serving goes on serving."""
        async with self._changing:
            await self._scan()
            if name not in self._found:
                raise NotFound(f"the repository has no file for model {name!r:.200}")
            self._unloaded.discard(name)
            if problems := await self._refresh(name, only_changed=False):
                raise InvalidRequest(f"model {name!r} failed to load: {problems[0]}")

    async def unload(self, name: str) -> None:
        async with self._changing:
            await self._scan()
            if name not in self._versions and name not in self._found:
                raise NotFound(f"there is no model {name!r:.200}")
            self._unloaded.add(name)
            for entry in self._versions.get(name, {}).values():
                entry.model, entry.loading, entry.reason = None, False, _UNLOADED
            self._latest.pop(name, None)
            _log.info("%s is unloaded", name)
            await self._in_loader(gc.collect)

    async def watch(self) -> None:
        """Load what has appeared or changed, once it has stayed the same between two looks."""
        before: dict[str, Hashable] = {}
        while True:
            await asyncio.sleep(self._settings.watch_interval)
            try:
                async with self._changing:
                    await self._scan()
                    now = await asyncio.to_thread(_fingerprints, self._found)
                    for name in sorted(now.keys() - self._unloaded):
                        if now[name] == before.get(name) != self._tried.get(name):
                            await self._refresh(name, only_changed=True)
                before = now
            except OSError as error:
                _log.error("cannot look for models: %s", error)

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    async def _scan(self) -> None:
        """Look for files, and forget the names that have neither a file nor a model."""
        self._found = await asyncio.to_thread(discover, self._sources)
        for name in self._versions.keys() - self._found.keys() - self._latest.keys():
            del self._versions[name]
            self._tried.pop(name, None)
            self._unloaded.discard(name)

    async def _refresh(self, name: str, *, only_changed: bool) -> list[str]:
        """Bring one model's versions into step with its files, and return what went wrong."""
        files, versions = self._found[name], self._versions[name]
        marks = self._tried[name] = tuple(file.fingerprint() for file in files)
        problems = []
        try:
            check_names(files)
            wanted = read_config(files[-1], self._settings).wanted(files)
            if not wanted:
                raise SetupError("none of the versions that its configuration lists is there")
        except SetupError as error:
            _log.error("%s failed to load: %s", name, error)
            wanted, problems = [], [str(error)]
        for file, mark in zip(files, marks, strict=True):
            entry = versions.setdefault(file.version, Version())
            changed, entry.fingerprint = mark != entry.fingerprint, mark
            if file not in wanted:
                entry.loading = False
                entry.reason = _LEFT_OUT if wanted else problems[0]
            elif changed or not only_changed or entry.reason:
                await self._load_version(file, entry)
                problems += [entry.reason] if entry.reason else []
        self._retire(name, files, wanted)
        return problems

    def _retire(self, name: str, files: list[ModelFile], wanted: list[ModelFile]) -> None:
        """Drop the versions that are gone or unwanted, if another is there to take over."""
        versions = self._versions[name]
        kept = {file.version for file in wanted}
        replaced = any(versions[number].model for number in kept)
        for number, entry in list(versions.items()):
            if number not in {file.version for file in files}:
                if replaced or not entry.model:
                    del versions[number]
            elif number not in kept and replaced:
                entry.model = None
        if models := self.models(name):
            self._latest[name] = models[-1]

    async def _load_version(self, file: ModelFile, entry: Version) -> None:
        started, entry.loading = time.monotonic(), True
        replacing = entry.model is not None
        try:
            entry.model = await self._in_loader(lambda: self._build(file, entry))
        except Exception as error:
            expected = isinstance(error, EngineError | SetupError | OSError)
            entry.reason = str(error) if expected else "an internal error; see the server's log"
            outcome = "failed to reload, and stays as it was" if replacing else "failed to load"
            _log.error("%s %s: %s", file.name, outcome, error, exc_info=not expected)
            return
        finally:
            entry.loading = False
        entry.reason = ""
        self._latest[file.name] = self.models(file.name)[-1]
        seconds = time.monotonic() - started
        _log.info("%s version %d is ready (%.2f s)", file.name, file.version, seconds)
        if replacing:
            await self._in_loader(gc.collect)

    def _build(self, file: ModelFile, entry: Version) -> ServedModel:
        settings = self._settings
        config = read_config(file, settings)
        engine = load(
            file.path,
            threads=settings.threads,
            cache_dir=settings.cache_dir,
            allowed_ops=settings.allowed_ops or None,
            snapshot=settings.snapshot,
        )
        if file.fingerprint() != entry.fingerprint:
            raise SetupError(f"{file.path} changed while it was being read")
        model = ServedModel(file, engine, config, entry.statistics)
        model.warm_up()
        return model

    async def _in_loader(self, work: Callable[[], T]) -> T:
        def run() -> T:
            self.busy = True
            try:
                return work()
            finally:
                self.busy = False

        return await asyncio.get_running_loop().run_in_executor(self._loader, run)


def _sources(settings: Settings) -> list[Source]:
    if settings.models:
        return [resolve(argument) for argument in settings.models]
    folder = settings.default_models
    if folder and folder.is_dir() and discover(sources := [Source(folder.absolute())]):
        return sources
    _log.info("no model was given, so the demo is served")
    return [Source(DEMO)]


def _fingerprints(found: dict[str, list[ModelFile]]) -> dict[str, Hashable]:
    return {name: tuple(file.fingerprint() for file in files) for name, files in found.items()}
