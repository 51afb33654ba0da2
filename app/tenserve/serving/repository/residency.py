"""Keeps the loaded models within `--max-model-memory`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import cast

from tenserve.errors import Overloaded, SetupError
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.catalog import Catalog
from tenserve.serving.repository.discovery import Fingerprint
from tenserve.serving.repository.entries import Entry, State

_log = logging.getLogger(__name__)


class Residency:
    """Loads models one at a time, and unloads the least recently used to make room."""

    def __init__(
        self, catalog: Catalog, limit: int | None, close: Callable[[ServedModel], Awaitable[None]]
    ) -> None:
        self._catalog, self._limit, self._close = catalog, limit, close
        self._one_at_a_time = asyncio.Lock()

    async def admit(self, entry: Entry, build: Callable[[], Awaitable[ServedModel]]) -> ServedModel:
        """Build an entry's model, and unload others to make room for it.

        Raises `SetupError` if it can never fit, and `Overloaded` if it does not fit now.
        """
        if (limit := self._limit) is None:
            return await build()
        async with self._one_at_a_time:
            others = self._others(entry)
            await asyncio.to_thread(lambda: [model.measure() for model in others])
            # Until it has been loaded once, the guess is its files and its weights packed.
            guess = 2 * sum(size for _, size, *_ in cast(Fingerprint, entry.fingerprint))
            await self._unload_down_to(limit - (entry.last_size or guess), entry)
            size = _bytes_held([model := await build()])
            if size <= limit and await self._unload_down_to(limit - size, entry):
                return model
        await self._close(model)
        if size > limit:
            raise SetupError(f"it holds {size} bytes, and --max-model-memory is {limit}")
        raise Overloaded("the other models hold sequences, and cannot be unloaded")

    async def _unload_down_to(self, size: int, own: Entry) -> bool:
        """Unload the least recently used, idle ones first, and say whether that was enough."""
        while _bytes_held(others := self._others(own)) > size:
            # A model with sequences would lose their state, and a pipeline holds next to nothing.
            movable = [model for model in others if not model.sequences and not model.pipeline]
            if not movable:
                return False
            model = min(movable, key=lambda model: (model.is_leased, model.last_used))
            others[model].last_size = _bytes_held([model])
            others[model].empty(State.ON_DEMAND)
            self._catalog.choose_default(model.name)
            _log.info("%s version %s is unloaded to make room", model.name, model.version)
            await self._close(model)
        return True

    def _others(self, own: Entry) -> dict[ServedModel, Entry]:
        entries = (entry for _, _, entry in self._catalog.entries() if entry is not own)
        return {entry.model: entry for entry in entries if entry.model}


def _bytes_held(models: Iterable[ServedModel]) -> int:
    return sum(model.memory.private + model.memory.mapped for model in models)
