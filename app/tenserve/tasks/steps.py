"""The unit of a task's work, which the server and the command line both run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Outputs: TypeAlias = Mapping[str, Any]

THREAD_LOAD = 512
"""The total size of steps that keeps one thread busy for a short run."""

# A window of tiny steps must not fill the queue that other requests need.
_MIN_SIZE = 32


@dataclass(frozen=True, slots=True)
class Step(Generic[T]):
    """One run of the model: for one text, one image or a block of records.

    Tasks yield steps lazily, so only those in flight hold any tensors.
    """

    inputs: dict[str, Any]
    finish: Callable[[Outputs], T]
    """Turns the run's outputs into the answer."""
    size: int = THREAD_LOAD
    """The work that it takes, counted in tokens."""
    tokens: int = 0
    truncated: bool = False
    warning: str | None = None
    """A likely mistake in an input that is answered all the same."""


class Task(Protocol):
    name: ClassVar[str]

    def describe(self) -> dict[str, Any]:
        """The task's name and settings, for the model's metadata."""


def next_window(steps: Iterator[Step[T]], threads: int) -> list[Step[T]]:
    """As many steps as fill one short run on `threads` threads. Empty when none is left."""
    window, size = [], 0
    for step in steps:
        window.append(step)
        if (size := size + max(step.size, _MIN_SIZE)) >= THREAD_LOAD * threads:
            break
    return window
