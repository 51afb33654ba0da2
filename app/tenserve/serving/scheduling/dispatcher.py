"""Asks lanes what they would run and the policy what may run, and runs it on worker threads."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tenserve.serving.scheduling.lane import Lane, Work
from tenserve.serving.scheduling.policy import (
    Capacity,
    Running,
    Start,
    next_start,
    share_threads,
)
from tenserve_engine import ThreadShare

_SHORTEST_SLEEP = 0.001


class _Run(NamedTuple):
    lane: Lane
    work: Work
    claim: Running
    usable_threads: int
    share: ThreadShare


class Dispatcher:
    """The one place where work starts. All its state belongs to the event loop."""

    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity, self._clock = capacity, clock
        self._workers = ThreadPoolExecutor(capacity.max_runs, "tenserve-run")
        self._runs: dict[int, _Run] = {}
        self._turns: dict[Lane, None] = {}
        """The lanes that may have work, in the order of their turns."""
        self._dispatch_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    def wake(self, lane: Lane) -> None:
        """Note that a lane's queue has changed. Requests that arrived together queue first."""
        self._turns[lane] = None
        self._dispatch_soon()

    def close(self) -> None:
        self._closed = True
        self._workers.shutdown(wait=False)

    def _dispatch_soon(self) -> None:
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._closed:
            return
        slow = []
        for lane in list(self._turns):
            if not lane.run_on_loop(self._clock()):
                slow.append(lane)
            elif len(lane):
                self._dispatch_soon()
            else:
                del self._turns[lane]
        if slow:
            self._start_runs(slow)

    def _start_runs(self, lanes: list[Lane]) -> None:
        now = self._clock()
        demands = {}
        for lane in lanes:
            if demand := lane.demand(now):
                demands[lane] = demand
            else:
                del self._turns[lane]
        started = []
        while True:
            running = [run.claim for run in self._runs.values()]
            start = next_start(self._capacity, running, demands, now)
            if not isinstance(start, Start):
                break
            lane = start.lane
            started.append(self._take(start, demands.pop(lane).threads, now))
            del self._turns[lane]
            if demand := lane.demand(now):
                demands[lane], self._turns[lane] = demand, None
        self._share_threads()
        loop = asyncio.get_running_loop()
        for run in started:
            self._workers.submit(self._work, loop, run)
        if start < math.inf:
            self._timer = loop.call_later(max(start - now, _SHORTEST_SLEEP), self._dispatch_soon)

    def _take(self, start: Start[Lane], usable_threads: int, now: float) -> _Run:
        lane = start.lane
        claim = Running(lane, start.threads, start.memory, now)
        run = _Run(lane, lane.take(start, now), claim, usable_threads, ThreadShare(start.threads))
        self._runs[id(run)] = run
        lane.running += 1
        return run

    def _share_threads(self) -> None:
        """Divide the threads anew among the runs in progress, after one has started or ended."""
        runs = self._runs.values()
        shares = share_threads(self._capacity.threads, [run.usable_threads for run in runs])
        for run, threads in zip(runs, shares, strict=True):
            run.share.threads = threads

    def _work(self, loop: asyncio.AbstractEventLoop, run: _Run) -> None:
        try:
            run.work.run(run.share)
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._finish, run)

    def _finish(self, run: _Run) -> None:
        del self._runs[id(run)]
        run.lane.running -= 1
        # The next run is dispatched first, so that it overlaps the encoding of these answers.
        self.wake(run.lane)
        run.work.finish()
