"""Holds a run to its memory limit where sizes depend on data, and so cannot be foreseen."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tenserve_engine.ops.budget import reserve

# Once such values have taken this share of the limit, every result is counted.
_LARGE_SHARE = 32


class Meter:
    """Keeps an upper bound on the bytes held, and counts them only when it passes the limit."""

    __slots__ = ("_bound", "_limit", "_unforeseen", "watching")

    def __init__(self, limit: int) -> None:
        self.watching = False
        self._limit = limit
        self._unforeseen = 0
        self._bound: float = 0

    def expect(self, size: int) -> None:
        """Refuse a result that is too large by itself, before it is made."""
        reserve(size)
        self._unforeseen += size
        if not self.watching and self._unforeseen * _LARGE_SHARE > self._limit:
            self.watching, self._bound = True, math.inf

    def admits(self, size: int) -> bool:
        """Whether there is surely room for this much more, which is then taken."""
        if self._bound + size >= self._limit:
            return False
        if self.watching:
            self._bound += size
        return True

    def count(self, results: Iterable[Any], frames: Iterable[list[Any]]) -> None:
        """Refuse to go on if, with these new results, the frames hold too much."""
        self._bound += sum(getattr(result, "nbytes", 0) for result in results)
        if self._bound > self._limit:
            self._bound = held = _bytes_held(value for frame in frames for value in frame)
            reserve(held)


def _bytes_held(values: Iterable[Any]) -> int:
    """The bytes in the values' buffers, each once, without read-only inputs and weights."""
    buffers: dict[int, int] = {}
    for value in values:
        for x in value if isinstance(value, list) else [value]:
            if isinstance(x, np.ndarray) and x.flags.writeable:
                key = id(x if x.base is None else x.base)
                buffers[key] = max(buffers.get(key, 0), x.nbytes)
    return sum(buffers.values())
