"""Lets calls that arrive together reach the service together, so that they share a batch."""

import asyncio
from collections.abc import Awaitable

_LARGEST_BURST = 16
_LONGEST_WAIT_SECONDS = 0.005
# Once calls have overlapped, the next few each wait some turns of the loop for another to arrive.
_LINGERING_CALLS = 8
_LINGERING_TURNS = 16


class Bursts:
    """Holds a call back until the calls that arrived just after it have been read.

    grpcio accepts one call at a time, so a quick model would otherwise answer each before the next
    came. A lone caller never waits.
    """

    def __init__(self) -> None:
        self._arrivals = self._lingering_calls = 0
        self._waiting: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def join(self, reading: Awaitable[bytes]) -> bytes:
        """A call's message, once the rest of its burst has been read too."""
        place = self._arrivals = self._arrivals + 1
        data = await reading
        for _ in range(_LINGERING_TURNS if self._lingering_calls else 0):
            if self._arrivals > place:
                break
            await asyncio.sleep(0)
        is_followed = self._arrivals > place
        self._lingering_calls = (
            _LINGERING_CALLS if is_followed else max(self._lingering_calls - 1, 0)
        )
        if is_followed and len(self._waiting) + 1 < _LARGEST_BURST:
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_LONGEST_WAIT_SECONDS, self._release)
            self._waiting.append(turn := loop.create_future())
            await turn
        else:
            self._release()
        return data

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for turn in waiting:
            if not turn.done():
                turn.set_result(None)
