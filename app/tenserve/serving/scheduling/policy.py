"""How runs share threads and memory. These are pure functions: no clock, queue or thread."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

LaneKey = TypeVar("LaneKey", bound=Hashable)

# With a run on every thread, how old the newest must be before another starts beside them: for
# a lane that has nothing running, and for one that has.
_IDLE_LANE_PATIENCE = 0.01
_BUSY_LANE_PATIENCE = 0.25
# Small runs are left out of the memory account. Together they hold at most this share of it.
_UNCOUNTED_SHARE = 1 / 16


class Capacity(NamedTuple):
    """What all runs share."""

    threads: int
    memory: int

    @property
    def max_runs(self) -> int:
        """The most runs at once. Half of them are kept for lanes that have nothing running."""
        return 2 * max(self.threads, 2)

    @property
    def small_run(self) -> int:
        """The bytes that any run may have, however much the others hold."""
        return int(self.memory * _UNCOUNTED_SHARE / self.max_runs)


class Demand(NamedTuple):
    """What a lane would start next."""

    threads: int = 1
    """The most that the run could use."""
    memory: int = 0
    """The bytes that it is known to need."""
    runs: int = 1
    """How many such runs the lane's queue is worth spreading over."""
    not_before: float = -math.inf


class Running(NamedTuple):
    """A run in progress, and what it was given."""

    lane: Hashable
    threads: int
    memory: int
    started: float


class Start(NamedTuple, Generic[LaneKey]):
    """The decision that a lane starts a run."""

    lane: LaneKey
    threads: int
    """The threads to size the work for."""
    memory: int
    spread: int
    """The lane is to divide its queue among this many runs, of which this is the first."""


def next_start(
    capacity: Capacity, running: Sequence[Running], demands: Mapping[LaneKey, Demand], now: float
) -> Start[LaneKey] | float:
    """The next run to start or, if none may, when to ask again. `demands` is in turn order."""
    small = capacity.small_run
    free_threads = capacity.threads - sum(run.threads for run in running)
    counted = sum(run.memory for run in running if run.memory > small)
    free_memory = capacity.memory - counted
    busy = {run.lane for run in running}
    newest = max((run.started for run in running), default=-math.inf)

    due: list[tuple[LaneKey, int]] = []
    wake_at, memory_is_awaited = math.inf, False
    for lane, demand in demands.items():
        if len(running) >= (capacity.max_runs // 2 if lane in busy else capacity.max_runs):
            continue
        if demand.memory > small and (
            memory_is_awaited or (counted and demand.memory > free_memory)
        ):
            # Later lanes may take no memory ahead of it, or it could wait for ever.
            memory_is_awaited = True
            continue
        start_at = demand.not_before
        if lane in busy and free_threads <= 0:
            start_at = max(start_at, newest + _BUSY_LANE_PATIENCE)
        elif len(running) >= capacity.threads:
            start_at = max(start_at, newest + _IDLE_LANE_PATIENCE)
        if start_at <= now:
            spare = 0 if memory_is_awaited else 2 * free_memory // capacity.max_runs
            due.append((lane, max(demand.memory, spare, small)))
        else:
            wake_at = min(wake_at, start_at)
    if not due:
        return wake_at

    lane, memory = due[0]
    portion = max(free_threads // len(due), 1)
    spread = min(demands[lane].runs, portion)
    return Start(lane, min(portion // spread, demands[lane].threads), memory, spread)


def share_threads(threads: int, usable: Sequence[int]) -> list[int]:
    """Equal shares for runs that can use so many threads each. Every run gets at least one."""
    shares = [1] * len(usable)
    order = sorted(range(len(usable)), key=usable.__getitem__)
    for place, index in enumerate(order):
        shares[index] = max(min(usable[index], threads // (len(order) - place)), 1)
        threads -= shares[index]
    return shares
