"""Notices models whose files have appeared or changed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping

from tenserve.serving.repository.discovery import Listing
from tenserve.serving.repository.naming import ModelFile

_log = logging.getLogger(__name__)


async def watch(
    scan: Callable[[], Awaitable[Mapping[str, list[ModelFile]]]],
    on_change: Callable[[str, list[ModelFile]], Awaitable[None]],
    interval: float,
) -> None:
    """Report each change once the files have stayed the same between two looks. It never ends."""
    before: dict[str, Hashable] = {}
    reported: dict[str, Hashable] = {}
    while True:
        await asyncio.sleep(interval)
        try:
            found = await scan()
            now = await asyncio.to_thread(_fingerprints, found)
            reported = {name: marks for name, marks in reported.items() if name in now}
            for name, marks in now.items():
                if marks == before.get(name) != reported.get(name):
                    await on_change(name, found[name])
                    reported[name] = marks
            before = now
        except Exception as error:
            _log.error("cannot look for models: %s", error, exc_info=error)


def _fingerprints(found: Mapping[str, list[ModelFile]]) -> dict[str, Hashable]:
    listing = Listing()
    return {name: tuple(map(listing.fingerprint, files)) for name, files in found.items()}
