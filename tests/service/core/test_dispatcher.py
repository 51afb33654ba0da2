"""The dispatcher, on a clock that the test moves."""

import asyncio
import threading

from tenserve.serving.scheduling.compute_lane import Computation, ComputeLane
from tenserve.serving.scheduling.dispatcher import Dispatcher
from tenserve.serving.scheduling.policy import Capacity, Demand


class WideLane(ComputeLane):
    def demand(self, now):
        return Demand(threads=64) if len(self) else None


class Held(Computation):
    """Work that shows its share of the threads, and ends when it is told to."""

    def __init__(self, dispatcher, lane):
        self._end, self._began = threading.Event(), threading.Event()
        super().__init__(self._end.wait)
        lane.offer(self)
        dispatcher.wake(lane)

    def run(self, share):
        self._share = share
        self._began.set()
        super().run(share)

    async def threads(self):
        await asyncio.sleep(0)
        await asyncio.to_thread(self._began.wait)
        return self._share.threads

    async def end(self):
        self._end.set()
        await self.settled


def test_a_long_run_gives_threads_up_and_takes_them_back():
    async def play():
        dispatcher = Dispatcher(Capacity(8, 2**30), lambda: 0.0)
        long = Held(dispatcher, WideLane())
        seen = [await long.threads()]
        quick = Held(dispatcher, ComputeLane())
        seen += [await quick.threads(), await long.threads()]
        await quick.end()
        seen.append(await long.threads())
        await long.end()
        return seen

    assert asyncio.run(play()) == [8, 1, 7, 8]


def test_a_second_run_of_a_lane_starts_when_the_clock_says():
    async def play():
        now = 0.0
        dispatcher, lane = Dispatcher(Capacity(2, 2**30), lambda: now), WideLane()
        first = Held(dispatcher, lane)
        await first.threads()
        second = Held(dispatcher, lane)
        await asyncio.sleep(0)
        seen = [lane.running]
        now = 1.0
        dispatcher.wake(lane)
        await asyncio.sleep(0)
        seen.append(lane.running)
        await first.end()
        await second.end()
        return [*seen, lane.running]

    assert asyncio.run(play()) == [1, 2, 0]
