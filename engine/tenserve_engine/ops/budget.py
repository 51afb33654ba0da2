"""The limits of the run in progress, for operators that the executor alone cannot hold to them."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from tenserve_engine.errors import OverBudget

_Item = TypeVar("_Item")

memory_limit: ContextVar[int | None] = ContextVar("memory_limit", default=None)
interrupt: ContextVar[Callable[[], None] | None] = ContextVar("interrupt", default=None)


def interruptible(items: Iterable[_Item]) -> Iterable[_Item]:
    """The items of a loop that may be long, with a `checkpoint` before each."""
    check = interrupt.get()
    return items if check is None else _checked(items, check)


def _checked(items: Iterable[_Item], check: Callable[[], None]) -> Iterator[_Item]:
    for item in items:
        check()
        yield item


def checkpoint() -> None:
    """Raise `RunCancelled` if the run is cancelled or out of time."""
    if check := interrupt.get():
        check()


def reserve(size: int) -> None:
    """Refuse, before it is allocated, a need for `size` bytes at once that is over the limit.

    The executor already does this for any output that a shape rule predicts.
    """
    limit = memory_limit.get()
    if limit is not None and size > limit:
        raise OverBudget(f"it needs {size:,} bytes, and the memory limit of a run is {limit:,}")
