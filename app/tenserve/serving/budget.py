"""The memory that requests may hold between them: bodies, inputs, outputs and unsent replies."""

import math
import threading
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np

from tenserve.errors import Overloaded, TooLarge

# A request may take this share of what the others leave, so a smaller one always finds room.
_SHARE_OF_FREE = 0.75
# No request is charged more than this share of the budget, although it may hold more. A very large
# request therefore leaves room for small ones, but not for a second like itself.
_LARGEST_CHARGE = 0.5
# A request of up to this many bytes is not counted, which spares it the budget's lock.
_UNCOUNTED = 2**12


class Budget:
    """A number of bytes that requests reserve from before they allocate. It is thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._charged = 0
        self._largest_charge = int(limit * _LARGEST_CHARGE)
        self._lock = threading.Lock()

    def resize(self, hold: "Hold", size: int, *, force: bool = False) -> bool:
        """Make a hold count for so many bytes, and say whether there was room."""
        with self._lock:
            charge = min(size, self._largest_charge)
            others = self._charged - hold.charge
            fits = charge <= hold.charge or charge <= _SHARE_OF_FREE * (self.limit - others)
            if (hold.closed and size) or not (fits or force):
                return False
            self.held += size - hold.counted
            self._charged = others + charge
            hold.counted, hold.charge = size, charge
            return True


class Hold:
    """One request's part of a budget."""

    __slots__ = ("_decoded", "budget", "charge", "closed", "counted", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0
        self.counted = 0
        """Its bytes in `Budget.held`: all of them, unless it has always been small."""
        self.charge = 0
        """Its bytes when room is judged, which are at most the largest charge."""
        self._decoded = 0
        self.closed = False

    def try_reserve(self, size: int, *, force: bool = False) -> bool:
        total = self.size + size
        if (total > _UNCOUNTED or self.counted) and not self.budget.resize(
            self, total, force=force
        ):
            return False
        self.size = total
        return True

    def reserve(self, size: int) -> None:
        """Take room for bytes that are about to be allocated, or raise `Overloaded`."""
        if not self.try_reserve(size):
            raise no_room()

    def reserve_decoded(self, size: int) -> None:
        """Reserve for values decoded from a body. Their total may not pass the whole budget."""
        if (total := self._decoded + size) > self.budget.limit:
            raise TooLarge(
                f"the request takes at least {total} bytes once it is decoded, and "
                f"--max-pending-bytes is {self.budget.limit}; send less at once"
            )
        self.reserve(size)
        self._decoded = total

    def count(self, size: int) -> None:
        """Add bytes that already exist, whether or not there is room for them."""
        self.try_reserve(size, force=True)

    def release(self, size: int) -> None:
        self._decoded = max(self._decoded - size, 0)
        self.try_reserve(-min(size, self.size))

    def close(self) -> None:
        """Give everything back. A thread that is still at work can reserve no more."""
        self.closed = True
        self.budget.resize(self, 0)


def no_room() -> Overloaded:
    return Overloaded("the server is overloaded: too many bytes are in progress")


def size_of(values: Iterable[Any]) -> int:
    """Roughly the bytes in some values, which may be arrays, sequences or maps."""
    total = 0
    for value in values:
        if isinstance(value, np.ndarray):
            # An empty array is still written as one empty list for each of its rows.
            total += value.nbytes or 3 * math.prod(takewhile(bool, value.shape))
            total += sum(map(len, value.flat)) if value.dtype == object else 0
        elif isinstance(value, list):
            total += size_of(value)
        elif isinstance(value, dict):
            total += 16 * len(value)
    return total
