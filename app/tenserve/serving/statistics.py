"""Counters for one version of a model. Only the event loop writes them, so they need no lock."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec import Struct

_SECONDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(slots=True)
class Tally:
    """The number of some measurements, and their sum."""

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


class Usage(Struct):
    """One request's use of its model. Times are on the clock of `time.monotonic`."""

    first_queued: float = 0.0
    last_answered: float = 0.0
    seconds_queued: float = 0.0
    seconds_computed: float = 0.0
    rows: int = 0


class Statistics:
    """One version's counters, in seconds. They outlive reloads, since clients subtract samples."""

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

        # Generation: the wait for each answer's first token, and for each later one.
        self.first_tokens = Histogram(_SECONDS)
        self.next_tokens = Histogram(_SECONDS)
        self.prompt_tokens = self.reused_tokens = 0

        self.batch_sizes = Histogram(_ROWS)
        self.runs_by_size = defaultdict[int, Tally](Tally)

    def count_run(self, rows: int, seconds: float) -> None:
        self.batch_sizes.add(rows)
        self.runs_by_size[rows].add(seconds)

    def count_success(self, usage: Usage, arrived: float, now: float) -> None:
        self.successes.add(now - arrived)
        self.decoding += (usage.first_queued or now) - arrived
        self.queueing.add(usage.seconds_queued)
        self.computing += usage.seconds_computed
        self.encoding += now - (usage.last_answered or now)
        self.rows += usage.rows
        self.last_inference = time.time()

    def count_failure(self, reason: str, seconds: float) -> None:
        self.failures.add(seconds)
        self.failure_reasons[reason] += 1
