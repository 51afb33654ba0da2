"""What one run lends its kernels: buffers, scratch memory and worker threads.

Launches are queued, and run together when numpy next needs a result. Python then works in bursts
with warm caches, workers are never left waiting for it, and the GIL changes hands once for many
kernels.

Idle workspaces and workers belong to the process, so a hundred models hold no more than one does.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np

from tenserve_engine.device import linker
from tenserve_engine.device.arena import Arena, lasting
from tenserve_engine.device.routine import COMMAND_SIZE, FORMULA_SCRATCH, Crew, Job, Mailbox
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops.budget import reserve
from tenserve_engine.storage.cache import Cache

_KEPT_SCRATCH_BYTES = 64 * 2**20
_QUEUE_LENGTH = 512
# For each thread, some tens of milliseconds, so that a cancelled run stops promptly.
MOST_COST_AT_ONCE = 2**29
_ADDRESS = ctypes.c_void_p
_ENQUEUE = ctypes.PYFUNCTYPE(None, _ADDRESS, _ADDRESS, ctypes.c_char_p, ctypes.py_object, _ADDRESS)
_DRAIN = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_int64, _ADDRESS)
_PERFORM = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.py_object, _ADDRESS)
_SERVE = ctypes.CFUNCTYPE(None, _ADDRESS)
_NONE = id(None)

_Result = TypeVar("_Result")


class _Worker:
    """A thread that never returns from compiled code, and so never wants the GIL."""

    def __init__(self, serve: int) -> None:
        # The thread still reads this while the interpreter frees its own objects at exit.
        allocate = ctypes.CDLL(None).calloc
        allocate.restype = _ADDRESS
        self.mailbox: int = allocate(256, 1)
        fields = (ctypes.c_int64 * len(Mailbox)).from_address(self.mailbox)
        fields[Mailbox.READ_END], fields[Mailbox.WRITE_END] = os.pipe()
        name = "tenserve-kernels"
        threading.Thread(target=_SERVE(serve), args=[self.mailbox], name=name, daemon=True).start()


class Workspace:
    def __init__(self, enqueue: int, drain: int, perform: int) -> None:
        self.threads = 1
        self._enqueue, self._drain = _ENQUEUE(enqueue), _DRAIN(drain)
        self._perform = _PERFORM(perform)
        self._commands = (ctypes.c_int64 * (_QUEUE_LENGTH * COMMAND_SIZE))()
        self._commands_address = ctypes.addressof(self._commands)
        self._queued = self._queued_cost = 0
        self._borrowed: list[object] = []
        self._arena = Arena(self._borrowed.append)
        self._workers: list[_Worker] = []
        self._seat(1, FORMULA_SCRATCH)

    def empty(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        """Queued launches may still use its memory: only a later launch may write to it."""
        return self._arena.empty(shape, dtype)

    lasting = staticmethod(lasting)

    def launch(self, code: int, job: Job, *operands: Array | None) -> None:
        """Queue a kernel. It sees only where its operands start."""
        if job.scratch > self._scratch_size:
            self._grow_scratch(job.scratch)
        command = self._commands_address + 8 * COMMAND_SIZE * self._queued
        self._enqueue(command, code, job.packed, operands, _NONE)
        # Holding the arena's own arrays would keep later launches from reusing their memory.
        blocks = self._arena.block_ids
        self._borrowed += [job, [x for x in operands if x is not None and id(x.base) not in blocks]]
        self._queued += 1
        self._queued_cost += job.cost
        if self._queued == _QUEUE_LENGTH or self._queued_cost > MOST_COST_AT_ONCE * self.threads:
            self.settle()

    def settle(self) -> None:
        """Run what is queued, with the GIL released. numpy may touch arrays only after this."""
        if self._queued:
            self._drain(self._commands_address, self._queued, self._crew_address)
            self._forget_queue()

    def perform(self, script: Array, bases: tuple[Array, ...], scratch: int) -> None:
        """Run recorded launches now, on these arrays."""
        self.settle()
        if scratch > self._scratch_size:
            self._grow_scratch(scratch)
        self._perform(script, len(script), bases, self._crew_address)

    def open(self, workers: list[_Worker]) -> None:
        self._workers, self.threads = workers, len(workers) + 1
        if self.threads > self._seats:
            self._seat(self.threads, self._scratch_size)
        self._enrol()

    def close(self) -> None:
        self._arena.release()
        self._forget_queue()
        self._workers = []
        if self._scratch.nbytes > _KEPT_SCRATCH_BYTES:
            self._seat(1, FORMULA_SCRATCH)

    def _grow_scratch(self, size: int) -> None:
        reserve(4 * size)
        self._seat(self._seats, size * 9 // 8)

    def _forget_queue(self) -> None:
        self._queued = self._queued_cost = 0
        self._borrowed.clear()

    def _seat(self, seats: int, size: int) -> None:
        stride = (size // 1024 + 2) * 4096
        self._scratch = np.empty(seats * stride + 64, np.uint8)
        self._seats, self._scratch_size = seats, size
        self._crew = (ctypes.c_int64 * (Crew.MAILBOXES + seats))()
        self._crew_address = ctypes.addressof(self._crew)
        self._crew[Crew.SCRATCH] = self._scratch.ctypes.data + 63 & -64
        self._crew[Crew.SCRATCH_STRIDE] = stride
        self._enrol()

    def _enrol(self) -> None:
        self._crew[Crew.WORKERS] = len(self._workers)
        for index, worker in enumerate(self._workers, Crew.MAILBOXES):
            self._crew[index] = worker.mailbox


current: ContextVar[Workspace] = ContextVar("workspace")

_idle_workspaces: list[Workspace] = []
_idle_workers: list[_Worker] = []
# Threads do not survive a fork.
os.register_at_fork(after_in_child=_idle_workers.clear)


class Workspaces:
    """Lends each run a workspace."""

    def __init__(self, cache: Cache) -> None:
        names = (
            "device.jit.thread_pool.enqueue",
            "device.jit.thread_pool.drain",
            "device.jit.thread_pool.perform",
            "device.jit.thread_pool.serve",
        )
        *self._queue, self._serve = (linker.address_of(name, cache) for name in names)

    @contextmanager
    def lend(self, threads: int) -> Iterator[Callable[[], None]]:
        """Gives the workspace's `settle`."""
        workspace = _take(_idle_workspaces, Workspace, *self._queue)
        workers = [_take(_idle_workers, _Worker, self._serve) for _ in range(threads - 1)]
        workspace.open(workers)
        token = current.set(workspace)
        try:
            yield workspace.settle
        finally:
            current.reset(token)
            workspace.close()
            _idle_workers.extend(workers)
            _idle_workspaces.append(workspace)


def settled(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A numpy function made safe for a kernel to fall back on."""

    def call(*arguments: object) -> _Result:
        current.get().settle()
        return function(*arguments)

    return call


def _take(idle: list[_Result], make: Callable[..., _Result], *code: int) -> _Result:
    try:
        return idle.pop()
    except IndexError:
        return make(*code)
