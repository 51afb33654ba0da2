"""The worker threads that all runs share, and the memory through which they are given work.

The protocol itself is compiled code, in `jit/thread_pool.py`.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, NamedTuple, Self

from tenserve_engine.device.routine import MAX_OPERANDS

COMMAND_SIZE = 2 + MAX_OPERANDS
"""The int64 words of a queued launch: the addresses of its code, its job and its operands."""
MAILBOX_SIZE = 32
"""The int64 words from one mailbox to the next, so that no two share a cache line."""
_MOST_WORKERS = 1023

_ADDRESS, _INT, _OBJECT = ctypes.c_void_p, ctypes.c_int64, ctypes.py_object
_PROTOTYPES = {
    "enqueue": ctypes.PYFUNCTYPE(None, _ADDRESS, _ADDRESS, ctypes.c_char_p, _OBJECT, _ADDRESS),
    "drain": ctypes.CFUNCTYPE(None, _ADDRESS, _INT, _ADDRESS),
    "replay": ctypes.CFUNCTYPE(None, _OBJECT, _INT, _OBJECT, _ADDRESS),
    "serve": ctypes.CFUNCTYPE(None, _ADDRESS),
}
POOL_ROUTINES = tuple(f"device.jit.thread_pool.{name}" for name in _PROTOTYPES)


class Mailbox(IntEnum):
    """The int64 fields through which a run hands a launch to one worker."""

    STATE = 0
    IS_ASLEEP = auto()
    LAUNCH = auto()
    SEAT = auto()
    """The worker's number within the launch, which selects its scratch memory."""
    READ_END = auto()
    WRITE_END = auto()
    """The ends of the pipe that wakes the worker."""


class Team(IntEnum):
    """The int64 fields that describe the threads of one run."""

    SCRATCH = 0
    SCRATCH_STRIDE = auto()
    SEATS = auto()
    """The most threads that the run may use, the caller included."""
    SHARE = auto()
    """The address of the number that it may use now."""
    POOL = auto()
    SLICE = auto()
    """The nanoseconds after which a series of launches returns to Python; 0 for never."""
    FINISHED = auto()
    """How many launches of the series are done. The next call continues from there."""
    INVITED = auto()
    """The first of one word for each seat after the caller's: the index of its worker."""


class PoolCode(NamedTuple):
    """The pool's compiled entry points. All but `enqueue` release the GIL."""

    enqueue: Any
    drain: Any
    replay: Any
    serve: Any

    @classmethod
    def linked(cls, address_of: Callable[[str], int]) -> Self:
        pairs = zip(_PROTOTYPES.values(), POOL_ROUTINES, strict=True)
        return cls(*(prototype(address_of(name)) for prototype, name in pairs))


class ThreadPool:
    """Workers that never return from compiled code, and so never want the GIL.

    A run claims idle workers for one launch at a time, so it holds only the threads that it uses.
    The pool's memory is the number of workers, followed by a mailbox for each.
    """

    def __init__(self, code: PoolCode) -> None:
        # Workers still read this while the interpreter frees its own objects at exit.
        allocate = ctypes.CDLL(None).calloc
        allocate.restype = _ADDRESS
        self.address: int = allocate((1 + _MOST_WORKERS) * MAILBOX_SIZE, 8)
        self.code = code
        self._count = _INT.from_address(self.address)
        self._lock = threading.Lock()

    @property
    def workers(self) -> int:
        return self._count.value

    def grow_to(self, workers: int) -> None:
        with self._lock:
            while self.workers < min(workers, _MOST_WORKERS):
                self._start_worker(self.address + 8 * MAILBOX_SIZE * (1 + self.workers))
                self._count.value += 1

    def _start_worker(self, mailbox: int) -> None:
        fields = (_INT * len(Mailbox)).from_address(mailbox)
        fields[Mailbox.READ_END], fields[Mailbox.WRITE_END] = os.pipe()
        threading.Thread(
            target=self.code.serve, args=[mailbox], name="tenserve-kernels", daemon=True
        ).start()
