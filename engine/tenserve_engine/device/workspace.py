"""What one run lends its kernels: buffers, scratch memory and a queue of launches.

Launches are queued, and run together when numpy next needs a result. Python then works in bursts
with warm caches, workers are never left waiting for it, and the GIL changes hands once for many
kernels.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from tenserve_engine.device.arena import Arena, detached
from tenserve_engine.device.routine import Code, Job
from tenserve_engine.device.share import ThreadShare, address_of_count
from tenserve_engine.device.thread_pool import COMMAND_SIZE, Team, ThreadPool
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import round_up
from tenserve_engine.ops.budget import reserve

_PAGE = 4096
_FIRST_SCRATCH_BYTES = 2**17
_KEPT_SCRATCH_BYTES = 64 * 2**20
_QUEUE_LENGTH = 512
# The queue keeps its launches' arrays alive, so it is run when it holds this much work a thread.
_MOST_QUEUED_COST = 2**29
_NANOSECONDS_BETWEEN_CHECKS = 10_000_000
_UNLIMITED = ThreadShare(2**31)
_NONE = id(None)
_SLICE, _FINISHED = int(Team.SLICE), int(Team.FINISHED)


class Workspace:
    """The `Launcher` of a real run. The device lends it to one run at a time."""

    def __init__(self, pool: ThreadPool) -> None:
        self.check: Callable[[], None] | None = None
        """Called between kernels, about every 10 ms. It raises to abandon the run."""
        self.fallback_reason: str | None = None
        self._pool, self._code = pool, pool.code
        self._limit, self._share = 1, _UNLIMITED
        self._commands = (ctypes.c_int64 * (_QUEUE_LENGTH * COMMAND_SIZE))()
        self._commands_address = ctypes.addressof(self._commands)
        self._queued = self._queued_cost = 0
        self._borrowed: list[object] = []
        self._arena = Arena(self._borrowed.append)
        self._allocate_scratch(1, _FIRST_SCRATCH_BYTES)

    @property
    def threads(self) -> int:
        return self._limit if self._share is _UNLIMITED else min(self._limit, self._share.threads)

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self._scratch.nbytes

    def empty(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        return self._arena.empty(shape, dtype)

    def detached(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        return detached(shape, dtype)

    def launch(self, code: Code, job: Job, /, **operands: Array | None) -> None:
        arrays = code.routine.arrange(job, operands)
        if job.scratch_bytes > self._scratch_bytes:
            self._grow_scratch(job.scratch_bytes)
        command = self._commands_address + 8 * COMMAND_SIZE * self._queued
        self._code.enqueue(command, code.address, job.packed, arrays, _NONE)
        # Holding the arena's own arrays would keep later launches from reusing their memory.
        blocks = self._arena.block_ids
        self._borrowed += [job, [x for x in arrays if x is not None and id(x.base) not in blocks]]
        self._queued += 1
        self._queued_cost += job.cost
        if self._queued == _QUEUE_LENGTH or self._queued_cost > _MOST_QUEUED_COST * self._limit:
            self.sync()

    def sync(self) -> None:
        if self._queued:
            self._run(self._code.drain, self._commands_address, self._queued)
            self._clear_queue()

    def replay(self, script: Array, bases: tuple[Array, ...], scratch_bytes: int) -> None:
        if self._queued:
            self.sync()
        if scratch_bytes > self._scratch_bytes:
            self._grow_scratch(scratch_bytes)
        self._run(self._code.replay, script, len(script), bases)

    def open(self, threads: int, share: ThreadShare | None) -> None:
        """Begin a run that uses at most `threads` threads, and at most its current `share`."""
        share = share or _UNLIMITED
        if threads > self._seats:
            self._allocate_scratch(threads, self._scratch_bytes)
        if threads != self._limit or share is not self._share:
            self._limit, self._share = threads, share
            self._describe_threads()

    def close(self) -> None:
        """End a run, dropping whatever it left queued."""
        if self._arena.is_used:
            self._arena.release()
        if self._borrowed:
            self._clear_queue()
        self.check = self.fallback_reason = None
        if self._scratch.nbytes > _KEPT_SCRATCH_BYTES:
            self._allocate_scratch(1, _FIRST_SCRATCH_BYTES)

    def _run(self, entry: Callable[..., None], series: object, count: int, *more: object) -> None:
        """Run a series of launches without the GIL, coming back in between only to `check`."""
        team, check = self._team, self.check
        team[_FINISHED], team[_SLICE] = 0, _NANOSECONDS_BETWEEN_CHECKS if check else 0
        entry(series, count, *more, self._team_address)
        while check and team[_FINISHED] < count:
            check()
            entry(series, count, *more, self._team_address)

    def _clear_queue(self) -> None:
        self._queued = self._queued_cost = 0
        self._borrowed.clear()

    def _grow_scratch(self, size: int) -> None:
        reserve(size)
        self._allocate_scratch(self._seats, size * 9 // 8)

    def _allocate_scratch(self, seats: int, size: int) -> None:
        # A spare page keeps threads apart, and lets vector loads pass the end of the last region.
        stride = round_up(size, _PAGE) + _PAGE
        self._scratch = np.empty(seats * stride + 64, np.uint8)
        self._seats, self._scratch_bytes = seats, size
        self._team = (ctypes.c_int64 * (Team.INVITED + seats))()
        self._team_address = ctypes.addressof(self._team)
        self._team[Team.SCRATCH] = round_up(self._scratch.ctypes.data, 64)
        self._team[Team.SCRATCH_STRIDE] = stride
        self._team[Team.POOL] = self._pool.address
        self._describe_threads()

    def _describe_threads(self) -> None:
        self._team[Team.SEATS] = self._limit
        self._team[Team.SHARE] = address_of_count(self._share)
