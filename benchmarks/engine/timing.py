"""Times engines in turns, so that a noisy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Sequence

_TURN_SECONDS = 0.25
# An engine's threads spin for a while after a run, and would slow the next one's turn.
_SETTLING_SECONDS = 0.1
_FEWEST_TURNS = 9


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def median_seconds(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """For each call, the median over its turns of each turn's median."""
    for call in calls:
        call()
        call()
    turns: list[list[float]] = [[] for _ in calls]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(turns[0]) < _FEWEST_TURNS:
        for call, medians in zip(calls, turns, strict=True):
            time.sleep(_SETTLING_SECONDS)
            turn_end, times = time.monotonic() + _TURN_SECONDS, [seconds_of(call)]
            while time.monotonic() < turn_end:
                times.append(seconds_of(call))
            medians.append(statistics.median(times))
    return [statistics.median(medians) for medians in turns]
