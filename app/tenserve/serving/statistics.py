"""Counters for one version of a model. Only the event loop writes them, so they need no lock."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

from tenserve.serving.scheduling.tickets import Ticket

_SECONDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(slots=True)
class Tally:
    count: int = 0
    total: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value


class Histogram(Tally):
    __slots__ = ("bounds", "counts")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        super().__init__()
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.counts[bisect_left(self.bounds, value)] += 1


class Statistics:
    """They outlive reloads, since clients subtract one sample from the next. Times are seconds."""

    def __init__(self) -> None:
        self.successes = Histogram(_SECONDS)
        self.failures = Tally()
        self.failure_reasons = Counter[str]()
        self.last_inference = 0.0
        self.rows = 0

        # The stages of each request that succeeded.
        self.decoding = 0.0
        self.queueing = Histogram(_SECONDS)
        self.computing = 0.0
        self.encoding = 0.0

        self.batch_sizes = Histogram(_ROWS)
        self.runs_by_size = defaultdict[int, Tally](Tally)

    def count_run(self, rows: int, seconds: float) -> None:
        self.batch_sizes.add(rows)
        self.runs_by_size[rows].add(seconds)

    def count_success(self, ticket: Ticket, received: float, answered: float) -> None:
        now = time.monotonic()
        self.successes.add(now - received)
        self.decoding += ticket.arrived - received
        self.queueing.add(ticket.started - ticket.arrived)
        self.computing += ticket.computed
        self.encoding += now - answered
        self.rows += ticket.rows
        self.last_inference = time.time()

    def count_failure(self, reason: str, seconds: float) -> None:
        self.failures.add(seconds)
        self.failure_reasons[reason] += 1
