"""Numbers a graph's values, and readies the constants that steps will read."""

from collections.abc import Sequence
from typing import Any

from tenserve_engine.ir import Array, Value
from tenserve_engine.storage.cache import Cache
from tenserve_engine.storage.residency import owned_bytes

_WORTH_SHARING = 2**20


class Slots:
    """The numbers of a graph's values in a frame, and the frame with its constants filled in."""

    def __init__(self, inputs: Sequence[Value], cache: Cache) -> None:
        self.frame: list[Any] = [None] * len(inputs)
        self._numbers: dict[Value | None, int] = {value: i for i, value in enumerate(inputs)}
        self._prepared: set[int] = set()
        self._cache = cache

    def of(self, value: Value | None, *, in_place: bool = False) -> int:
        """The value's slot. A skipped input has one too, which stays None.

        With `in_place`, a constant is not moved to aligned memory for this use.
        """
        slot = self._numbers.setdefault(value, len(self.frame))
        if slot == len(self.frame):
            self.frame.append(value and value.constant)
        if not in_place and self.frame[slot] is not None and slot not in self._prepared:
            self.frame[slot] = self._prepare(self.frame[slot])
            self._prepared.add(slot)
        return slot

    def _prepare(self, constant: Array) -> Array:
        """Move a constant to the cache if it is unaligned, or large and in private memory."""
        computed = owned_bytes(constant) >= _WORTH_SHARING
        if (constant.flags.aligned and not computed) or 0 in constant.strides:
            return constant
        return self._cache.array("aligned", [constant], lambda: constant)
