"""The lane for a request's own computing, such as decoding a large body or tokenizing."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tenserve.serving.scheduling.lane import Lane, Ticket
from tenserve.serving.scheduling.policy import Demand, Start
from tenserve_engine import ThreadShare

T = TypeVar("T")


class Computation(Ticket, Generic[T]):
    """A function to call on one thread. It is both a ticket and its own work."""

    __slots__ = ("_failure", "_function", "result")
    result: T

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._function = function
        self._failure: Exception | None = None

    def run(self, share: ThreadShare) -> None:
        try:
            self.result = self._function()
        except Exception as error:
            self._failure = error

    def finish(self) -> None:
        # The error's traceback leads back here, and a cycle would keep the request's data alive.
        failure, self._failure = self._failure, None
        self.settle(failure)


class ComputeLane(Lane):
    """Computations in order of arrival."""

    def __init__(self) -> None:
        self._queue: dict[Computation[Any], None] = {}

    def __len__(self) -> int:
        return len(self._queue)

    def offer(self, ticket: Computation[Any]) -> None:
        self._queue[ticket] = None

    def withdraw(self, ticket: Computation[Any]) -> None:
        self._queue.pop(ticket, None)

    def demand(self, now: float) -> Demand | None:
        return Demand() if self._queue else None

    def take(self, start: Start[Any], now: float) -> Computation[Any]:
        first = next(iter(self._queue))
        del self._queue[first]
        return first
