"""What runs have cost, to predict what the next will."""

from collections.abc import Hashable

_REMEMBERED_FORMS = 512


def smoothed(old: float | None, new: float) -> float:
    """A moving average that falls faster than it rises, since first runs are slow ones."""
    return new if old is None else old + (new - old) * (0.25 if new > old else 0.75)


class Costs:
    """Seconds a row, for each kind of run and each power of two of rows."""

    def __init__(self) -> None:
        self._per_row: dict[Hashable, dict[int, float]] = {}

    def record(self, kind: Hashable, rows: int, seconds: float) -> None:
        rates = self._per_row.pop(kind, {})
        scale = rows.bit_length()
        rates[scale] = smoothed(rates.get(scale), seconds / rows)
        self._per_row[kind] = rates
        if len(self._per_row) > _REMEMBERED_FORMS:
            del self._per_row[next(iter(self._per_row))]

    def seconds(self, kind: Hashable, rows: int) -> float | None:
        """Errs on the long side: rows never cost more in a larger batch than in a smaller one."""
        rates = self._per_row.get(kind)
        if rates is None:
            return None
        scale = rows.bit_length()
        if scale in rates:
            return rates[scale] * rows
        return min(rate * max(rows, 1 << (known - 1)) for known, rate in rates.items())

    def rows_within(self, kind: Hashable, seconds: float) -> int | None:
        rates = self._per_row.get(kind)
        return None if rates is None else int(seconds / max(min(rates.values()), 1e-9))
