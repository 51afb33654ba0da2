"""Predicts the cost of a run from the measured costs of earlier ones."""

from collections.abc import Hashable

_REMEMBERED_KINDS = 512


def smoothed(old: float | None, new: float) -> float:
    """A moving average that falls faster than it rises, since first runs are slow ones."""
    return new if old is None else old + (new - old) * (0.25 if new > old else 0.75)


class Costs:
    """Thread-seconds for each row or token, by kind of run and power of two of its size."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, dict[int, float]] = {}

    def record(self, kind: Hashable, size: int, thread_seconds: float) -> None:
        rates = self._rates.pop(kind, {})
        scale = size.bit_length()
        rates[scale] = smoothed(rates.get(scale), thread_seconds / size)
        self._rates[kind] = rates
        if len(self._rates) > _REMEMBERED_KINDS:
            del self._rates[next(iter(self._rates))]

    def thread_seconds(self, kind: Hashable, size: int) -> float | None:
        """A run's predicted cost. It errs high, since a row never costs more in a larger batch."""
        rates = self._rates.get(kind)
        if rates is None:
            return None
        scale = size.bit_length()
        if scale in rates:
            return rates[scale] * size
        return min(rate * max(size, 1 << (known - 1)) for known, rate in rates.items())

    def size_within(self, kind: Hashable, thread_seconds: float) -> int | None:
        """The size of the largest run that should cost no more than this."""
        rates = self._rates.get(kind)
        return None if rates is None else int(thread_seconds / max(min(rates.values()), 1e-9))
