"""The memory limit of the run in progress, for operators whose needs exceed their outputs."""

from contextvars import ContextVar

from tenserve_engine.errors import OverBudget

memory_limit: ContextVar[int | None] = ContextVar("memory_limit", default=None)


def reserve(size: int) -> None:
    """Refuse, before it is allocated, a need for `size` bytes at once that is over the limit.

    The executor already does this for any output that a shape rule predicts.
    """
    limit = memory_limit.get()
    if limit is not None and size > limit:
        raise OverBudget(f"it needs {size:,} bytes, and the memory limit of a run is {limit:,}")
