"""A run's number of threads, which can change while it runs."""

import ctypes


class ThreadShare:
    """How many threads a run may use now. Pass it as `RunOptions(share=...)`.

    Another thread may set `threads` during the run. Workers above a lowered number leave when
    they finish their current task, and a raised number applies from the next kernel. The run
    never passes `RunOptions.threads` or the model's own limit, and its answer does not change.
    """

    __slots__ = ("_address", "_cell")

    def __init__(self, threads: int) -> None:
        self._cell = ctypes.c_int64()
        self._address = ctypes.addressof(self._cell)
        self.threads = threads

    def __repr__(self) -> str:
        return f"ThreadShare({self.threads})"

    @property
    def threads(self) -> int:
        return self._cell.value

    @threads.setter
    def threads(self, threads: int) -> None:
        if type(threads) is not int or not 0 < threads < 2**63:
            raise ValueError(f"threads must be a whole number above 0, but got {threads!r}")
        self._cell.value = threads


def address_of_count(share: ThreadShare) -> int:
    """Where compiled code reads the share's number, for as long as the share lives."""
    return share._address
