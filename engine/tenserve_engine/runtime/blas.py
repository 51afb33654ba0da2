"""Holds numpy's BLAS to a run's share of the threads.

Its setting belongs to the whole process, so the newest run's share applies while runs overlap,
and the original comes back when none is left.
"""

import threading
from functools import cache
from typing import Any

_lock = threading.Lock()
_runs = 0
_threads: int | None = None


@cache
def _libraries() -> tuple[list[Any], int]:
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return libraries, max((library.num_threads for library in libraries), default=1)


def enter(threads: int) -> None:
    global _runs
    with _lock:
        _runs += 1
        _set(threads)


def leave() -> None:
    global _runs
    with _lock:
        _runs -= 1
        if not _runs:
            _set(_libraries()[1])


def _set(threads: int) -> None:
    global _threads
    libraries, original = _libraries()
    threads = min(threads, original)
    if threads != (_threads or original):
        for library in libraries:
            library.set_num_threads(threads)
        _threads = threads
