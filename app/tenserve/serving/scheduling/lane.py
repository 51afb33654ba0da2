"""The interface between the dispatcher and each kind of work."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, Protocol

from tenserve.serving.scheduling.policy import Demand, Start
from tenserve_engine import ThreadShare


class Ticket:
    """A request's place in a lane. It is settled once, by an answer or an error."""

    __slots__ = ("error", "settled")

    def __init__(self) -> None:
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.error: Exception | None = None

    def settle(self, error: Exception | None = None) -> None:
        if not self.settled.done():
            self.error = error
            self.settled.set_result(None)


class Work(Protocol):
    """One run that a lane has given out."""

    def run(self, share: ThreadShare) -> None:
        """Do the work, on a worker thread. It keeps its outcome, a failure too, for `finish`."""

    def finish(self) -> None:
        """Hand the outcome to those who wait for it, on the event loop."""


class Lane(ABC):
    """A queue of one kind of work. Its methods are called only on the event loop."""

    running = 0
    """Its runs on worker threads, as the dispatcher counts them."""

    @abstractmethod
    def __len__(self) -> int:
        """The requests that are waiting."""

    @abstractmethod
    def offer(self, ticket: Any) -> None:
        """Queue a ticket of the lane's own kind."""

    @abstractmethod
    def withdraw(self, ticket: Any) -> None:
        """Forget a settled ticket, if it is still queued."""

    @abstractmethod
    def demand(self, now: float) -> Demand | None:
        """What it would start next; None if nothing, until it is offered more or a run ends."""

    @abstractmethod
    def take(self, start: Start[Any], now: float) -> Work:
        """Give out what it last demanded, sized to fit `start`."""

    def run_on_loop(self, now: float) -> bool:
        """Do its next work at once if that costs less than a trip to a thread, and say so."""
        return False
