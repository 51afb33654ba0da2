"""The owner of all that kernels need in a process: target, linker, thread pool and workspaces."""

import ctypes
import os
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from tenserve_engine.device.linker import Compiler, KernelsUnavailable, Linker
from tenserve_engine.device.share import ThreadShare
from tenserve_engine.device.target import TARGET
from tenserve_engine.device.thread_pool import COMMAND_SIZE, PoolCode, ThreadPool
from tenserve_engine.device.workspace import Workspace
from tenserve_engine.host import available_threads
from tenserve_engine.storage.cache import Cache


class Device:
    """Workers and workspaces belong to the device, so a hundred models hold no more than one.

    A workspace that no run has used for `idle_seconds` is given back to the system.
    """

    def __init__(self, idle_seconds: float = 10.0) -> None:
        self.target = TARGET
        self.linker = Linker(TARGET)
        self._idle_seconds = idle_seconds
        self._code: PoolCode | None = None
        self.forget_threads()

    def start(self, cache: Cache, compiler: Compiler | None = None) -> None:
        """Link the thread pool, which a lease needs. Raises `KernelsUnavailable` if it cannot."""
        if self._code is None:
            if sysconfig.get_config_var("Py_GIL_DISABLED"):
                raise KernelsUnavailable("the arena counts references, so it needs the GIL")
            code = PoolCode.linked(partial(self.linker.address_of, cache=cache, compiler=compiler))
            _check_object_layout(code)
            self._code = code

    @contextmanager
    def lease(self, threads: int, share: ThreadShare | None = None) -> Iterator[Workspace]:
        """A workspace for one run, from `acquire` to `release`."""
        workspace = self.acquire(threads, share)
        try:
            yield workspace
        finally:
            self.release(workspace)

    @property
    def idle_bytes(self) -> int:
        """The memory of the workspaces that no run is using."""
        return sum(workspace.nbytes for _, workspace in self._idle.copy())

    @property
    def workers(self) -> int:
        return self._pool.workers if self._pool else 0

    def trim(self, idle_for: float = 0.0) -> None:
        """Free the workspaces that have been idle for at least this many seconds."""
        cutoff, freed = time.monotonic() - idle_for, False
        with suppress(IndexError):
            while self._idle[0][0] <= cutoff:
                self._idle.popleft()
                freed = True
        # glibc keeps freed blocks of up to 32 MiB for itself unless it is asked for them.
        if freed and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            malloc_trim(0)

    def forget_threads(self) -> None:
        """Start again with no workers or workspaces, as the child of a fork must."""
        self._lock = threading.Lock()
        self._pool: ThreadPool | None = None
        self._most_workers = available_threads() - 1
        self._helpers: dict[Workspace, int] = {}
        """The workers that each run in progress could use."""
        self._idle: deque[tuple[float, Workspace]] = deque()
        """Workspaces with the times at which they were returned, oldest first."""
        self._timer: threading.Timer | None = None

    def acquire(self, threads: int, share: ThreadShare | None) -> Workspace:
        pool = self._pool or self._make_pool()
        try:
            _, workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(pool)
        workspace.open(threads, share)
        if threads > 1:
            wanted = threads - 1 + sum(self._helpers.copy().values())
            wanted = min(wanted, max(self._most_workers, threads - 1))
            if wanted > pool.workers:
                pool.grow_to(wanted)
            self._helpers[workspace] = threads - 1
        return workspace

    def release(self, workspace: Workspace) -> None:
        self._helpers.pop(workspace, None)
        workspace.close()
        self._idle.append((time.monotonic(), workspace))
        if self._timer is None:
            self._schedule_trim()

    def _make_pool(self) -> ThreadPool:
        assert self._code is not None, "the device has not been started"
        with self._lock:
            self._pool = self._pool or ThreadPool(self._code)
            return self._pool

    def _schedule_trim(self) -> None:
        # No thread can be started while the interpreter exits, and none is needed then.
        with self._lock, suppress(RuntimeError):
            if self._timer is None:
                timer = threading.Timer(self._idle_seconds, self._trim_idle)
                timer.name, timer.daemon = "tenserve-trim", True
                timer.start()
                self._timer = timer

    def _trim_idle(self) -> None:
        self.trim(self._idle_seconds)
        with self._lock:
            self._timer = None
        if self._idle:
            self._schedule_trim()


def _check_object_layout(code: PoolCode) -> None:
    """Compiled code reads tuples and arrays directly, so check that it finds what Python sees."""
    array, command = np.empty(4)[1:], (ctypes.c_int64 * COMMAND_SIZE)()
    code.enqueue(ctypes.addressof(command), 0, b"", (None, array), id(None))
    if command[2:5] != [0, array.ctypes.data, 0]:
        raise KernelsUnavailable("this Python or numpy lays out its objects in an unknown way")


_DEFAULT = Device()
os.register_at_fork(after_in_child=_DEFAULT.forget_threads)


def default_device() -> Device:
    """The device that every model of this process runs on."""
    return _DEFAULT
