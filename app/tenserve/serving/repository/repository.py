"""Which models are served, and their loading, reloading and unloading."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tenserve.errors import (
    InvalidRequest,
    NotFound,
    Overloaded,
    SetupError,
    Unavailable,
)
from tenserve.serving.model import ServedModel
from tenserve.serving.pipelines import Signature
from tenserve.serving.repository.catalog import Catalog, selected
from tenserve.serving.repository.config import PipelineStep, read_config
from tenserve.serving.repository.discovery import Listing
from tenserve.serving.repository.entries import Action, Entry, Found, State, reconcile
from tenserve.serving.repository.loader import Loader
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.repository.residency import Residency
from tenserve.serving.repository.scanner import Scanner
from tenserve.serving.repository.watcher import watch
from tenserve.settings import Settings
from tenserve_engine import EngineError

T = TypeVar("T")
Files = dict[str, list[ModelFile]]

_log = logging.getLogger(__name__)

_LOADER_THREADS = 2


class Repository:
    """Keeps the catalog in step with the files, and with what is asked of it."""

    def __init__(self, settings: Settings, *, waits_for_kernels: bool = False) -> None:
        """Raises `SetupError` if a path is missing or holds no model. It downloads nothing.

        Unless it `waits_for_kernels`, a model is ready on numpy while they are being compiled.
        """
        self._settings = settings
        self._scanner = Scanner(settings)
        self._loader = Loader(settings, waits_for_kernels=waits_for_kernels)
        self.catalog = Catalog()
        self._demand_loads: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._awaits: dict[str, str] = {}
        """For each pipeline that is loading, the model that it waits for."""
        self._residency = Residency(self.catalog, settings.max_model_memory, self._close)
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._threads = ThreadPoolExecutor(_LOADER_THREADS, "tenserve-load")
        self._jobs: set[Future[Any]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self.loaded = False
        """Whether every model that was there at the start has been tried."""

        self._found = self._expect(self._scanner.scan())
        if not (self._found or self._scanner.must_fetch or settings.watch):
            raise SetupError(f"there is no .onnx or .rten file in {self._scanner}")

    @property
    def busy(self) -> bool:
        """Whether a thread is loading or downloading."""
        return bool(self._jobs)

    async def lease(self, name: str, version: str | None) -> ServedModel:
        """A model that stays open until its `release` is called. It is loaded if need be."""
        if version is not None or (model := self.catalog.defaults.get(name)) is None:
            name, number, entry = self.catalog.find(name, version)
            # Another load may unload it again before this request has its turn.
            while (model := entry.model) is None:
                await asyncio.shield(self._on_demand(name, number))
                _, _, entry = self.catalog.find(name, str(number))
        model.acquire()
        return model

    async def index(self) -> list[tuple[str, int, Entry]]:
        """Every version that is served, or whose file is in the sources at this moment."""
        found = await self._scan()
        listed = {(f.name, f.version): Entry() for files in found.values() for f in files}
        for name, number, entry in self.catalog.entries():
            if entry.model or (name, number) in listed:
                listed[name, number] = entry
        return [(name, number, listed[name, number]) for name, number in sorted(listed)]

    async def start(self) -> None:
        """Try to load every model. Raises `SetupError` if none loads and none can come later."""
        if self._scanner.must_fetch:
            self._found = self._expect(await self._off_loop(self._scanner.fetch))
        for name, files in self._found.items():
            await self._refresh(name, files)
        if not self.catalog.names() and not self._settings.watch:
            raise SetupError("no model could be loaded")
        self.loaded = True
        if self._settings.watch:
            self._watcher = asyncio.create_task(
                watch(self._scan, self._on_change, self._settings.watch_interval)
            )

    async def load(self, name: str, version: str | None = None) -> None:
        """Load or reload a model, or one version. If that fails, what was serving goes on."""
        found = await self._scan()
        name = name if name in found else self.catalog.canonical(name)
        if name not in found:
            raise NotFound(f"the repository has no file for model {name!r:.200}")
        files = {file.version: file for file in found[name]}
        asked = [number for number, _ in selected(name, files, version)]
        if problem := await self._refresh(name, found[name], asked):
            raise InvalidRequest(f"model {name!r} failed to load: {problem}")

    async def unload(self, name: str, version: str | None = None) -> None:
        found = await self._scan()
        name = name if name in found else self.catalog.canonical(name)
        if name not in self.catalog.by_name and name not in found:
            raise NotFound(f"there is no model {name!r:.200}")
        async with self._locks[name]:
            entries = self.catalog.by_name.setdefault(name, {})
            for file in found.get(name, ()):
                entries.setdefault(file.version, Entry())
            for number, entry in selected(name, entries, version):
                await self._change(name, entry, partial(entry.empty, State.UNLOADED))
                _log.info("%s version %d is unloaded", name, number)

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def close(self) -> None:
        for task in self._closing:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _expect(self, found: Files) -> Files:
        """Mark the models that are there at the start as loading."""
        for name, files in found.items():
            entries = self.catalog.by_name.setdefault(name, {})
            for file in files:
                entries.setdefault(file.version, Entry(State.LOADING, is_required=True))
        self.catalog.note_aliases(found)
        self.catalog.is_incomplete = self._scanner.must_fetch
        return found

    async def _scan(self) -> Files:
        """Look for files, and forget the names that have neither a file nor a model."""
        numbered = {name for name, entries in self.catalog.by_name.items() if entries.keys() - {1}}
        self._found = found = await asyncio.to_thread(self._scanner.scan, numbered)
        for name in self.catalog.by_name.keys() - found.keys():
            if self.loaded and not self.catalog.models(name) and not self._locks[name].locked():
                del self._locks[name]
                self.catalog.forget(name)
        self.catalog.note_aliases(found)
        return found

    async def _on_change(self, name: str, files: list[ModelFile]) -> None:
        if self.catalog.is_off(name):
            return
        await self._refresh(name, files)
        # A pipeline that failed for want of this model gets another try.
        for pipeline, _, entry in list(self.catalog.entries()):
            if name in entry.steps and entry.error and pipeline in self._found:
                entry.fingerprint = None
                await self._refresh(pipeline, self._found[pipeline])

    async def _refresh(
        self, name: str, files: list[ModelFile], asked: list[int] | None = None
    ) -> str | None:
        """Bring a model into step with its files, and return the first thing that went wrong.

        If some versions are `asked` for, only those are loaded, whether or not they have changed.
        """
        async with self._locks[name]:
            entries = self.catalog.by_name.setdefault(name, {})
            for file in files:
                entries.setdefault(file.version, Entry())
            try:
                found, pinned = await self._off_loop(partial(_survey, files, self._settings))
            except SetupError as error:
                _log.error("%s failed to load: %s", name, error)
                for file in files:
                    entries[file.version].fail(str(error))
                    entries[file.version].fingerprint = None
                return str(error)
            self.catalog.pin(name, pinned)
            actions = reconcile(found, entries)
            problems = []
            for file, fingerprint, is_wanted in found:
                entry = entries[file.version]
                is_due = actions.get(file.version) is Action.LOAD
                if is_due if asked is None else is_wanted and file.version in asked:
                    entry.fingerprint = fingerprint
                    if self._settings.lazy and asked is None and not entry.model:
                        await self._change(name, entry, partial(entry.empty, State.ON_DEMAND))
                    else:
                        await self._load(file, entry)
                    problems.append(entry.error)
            self.catalog.pin(name, pinned)
            for version, action in reconcile(found, entries).items():
                if action is not Action.LOAD:
                    entry = entries.pop(version) if action is Action.FORGET else entries[version]
                    await self._change(name, entry, partial(entry.empty, State.LEFT_OUT))
            return next(filter(None, problems), None)

    def _on_demand(self, name: str, version: int) -> asyncio.Task[None]:
        """The task that loads a version. Requests that arrive meanwhile share it."""

        async def load() -> None:
            try:
                if name not in self._found:
                    raise NotFound(f"model {name!r} is unavailable: its file is gone")
                await self._refresh(name, self._found[name], [version])
                if not self.catalog.find(name, str(version))[2].model:
                    raise Unavailable(f"model {name!r} finds no room within --max-model-memory")
            finally:
                del self._demand_loads[name, version]

        if (name, version) not in self._demand_loads:
            self._demand_loads[name, version] = asyncio.create_task(load())
        return self._demand_loads[name, version]

    async def _load(self, file: ModelFile, entry: Entry) -> None:
        started = time.monotonic()
        if not entry.can_answer:
            entry.state = State.LOADING
        try:
            config = await self._off_loop(partial(read_config, file, self._settings))
            entry.steps = {self.catalog.canonical(step.model) for step in config.steps}
            steps = [await self._signature(file.name, step) for step in config.steps]
            build = partial(
                self._loader.build,
                file,
                config,
                entry.fingerprint,
                entry.statistics,
                steps,
                is_alone=not self.loaded,
            )
            model = await self._residency.admit(entry, partial(self._off_loop, build))
        except Overloaded as error:
            _log.warning("%s is not loaded: %s", file.name, error)
            if entry.model:
                entry.fail(f"its new file finds no room within --max-model-memory: {error}")
            else:
                entry.state = State.ON_DEMAND
            return
        except Exception as error:
            expected = isinstance(error, EngineError | SetupError | OSError)
            entry.fail(str(error) if expected else "an internal error; see the server's log")
            outcome = "failed to reload, and stays as it was" if entry.model else "failed to load"
            _log.error("%s %s: %s", file.name, outcome, error, exc_info=not expected)
            return
        if entry.model and entry.model.sequences is not None and model.sequences is not None:
            model.sequences.note_reload(entry.model.sequences)
        seconds = time.monotonic() - started
        _log.info("%s version %d is ready (%.2f s)", file.name, file.version, seconds)
        await self._change(file.name, entry, partial(entry.fill, model))

    async def _signature(self, pipeline: str, step: PipelineStep) -> Signature:
        """What a step's model takes and gives. It is loaded first if it has not been."""
        name = awaited = self.catalog.canonical(step.model)
        while awaited != pipeline and awaited in self._awaits:
            awaited = self._awaits[awaited]
        if awaited == pipeline:
            raise SetupError(f"its step {step.model!r} leads back to itself")
        self._awaits[pipeline] = name
        try:
            if (
                name in self._found
                and not self.catalog.versions(name)
                and not self.catalog.is_off(name)
            ):
                await self._refresh(name, self._found[name])
            model = await self.lease(name, step.version_name)
        except (NotFound, Unavailable) as error:
            raise SetupError(f"its step {step.model!r} cannot run: {error}") from None
        finally:
            del self._awaits[pipeline]
        model.release()
        return model.signature

    async def _change(self, name: str, entry: Entry, change: Callable[[], None]) -> None:
        """Fill or empty an entry, and close the model that it held once nobody leases that."""
        old = entry.model
        change()
        self.catalog.choose_default(name)
        if old and old.is_leased:
            self._closing.add(task := asyncio.create_task(self._close(old)))
            task.add_done_callback(self._closing.discard)
        elif old:
            await self._close(old)

    async def _close(self, model: ServedModel) -> None:
        await model.wait_until_unleased()
        if model.sequences is not None:
            model.sequences.close()
        if model.generations is not None:
            await self._off_loop(model.generations.generator.close)
        await self._off_loop(model.engine.close)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        self._jobs.add(job := self._threads.submit(work))
        job.add_done_callback(self._jobs.discard)
        return await asyncio.wrap_future(job)


def _survey(files: list[ModelFile], settings: Settings) -> tuple[list[Found], int | None]:
    """A model's files as they are now, and its `default_version`."""
    config, listing = read_config(files[-1], settings), Listing()
    if not (wanted := config.wanted(files)):
        raise SetupError("none of the versions that its configuration lists is there")
    if config.default_version not in (None, *(file.version for file in wanted)):
        raise SetupError(
            f"its default_version, {config.default_version}, is not one that is served"
        )
    found = [Found(file, listing.fingerprint(file), file in wanted) for file in files]
    return found, config.default_version
