"""The lane for generation. Each run is one step of all its sequences together."""

import time
from bisect import insort
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from tenserve.errors import Overloaded
from tenserve.serving.scheduling.failures import explained
from tenserve.serving.scheduling.lane import Lane, Ticket
from tenserve.serving.scheduling.policy import Demand, Start
from tenserve.serving.statistics import Statistics
from tenserve.settings import ModelLimits
from tenserve_engine import (
    EngineError,
    GenerateOptions,
    Generation,
    Generator,
    InputError,
    RunOptions,
    ThreadShare,
    Token,
)

# A sequence sits steps out while this many of its tokens are unread.
MAX_UNREAD_TOKENS = 32
_ROOM_POLL_SECONDS = 0.05
# Each token of a prompt delays its turn as if it had arrived this many seconds later.
_PATIENCE_PER_TOKEN = 0.005


class GenerationTicket(Ticket):
    """One sequence. It is settled when it has ended, and until then gathers tokens."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        priority: int,
        arrived: float,
        notify: Callable[[], None],
    ) -> None:
        """`notify` is called when there is a new token, and at the end."""
        super().__init__()
        self.prompt, self.options, self.priority = prompt, options, priority
        self.arrived, self.notify = arrived, notify
        self.generation: Generation | None = None
        self.unread: list[Token] = []
        self.started = self.last_token_at = self.computed = 0.0

    @property
    def turn(self) -> tuple[int, float]:
        """The order in which prompts are read. A short one passes a long one, but not for ever."""
        return self.priority, self.arrived + len(self.prompt) * _PATIENCE_PER_TOKEN


class GenerationLane(Lane):
    """Sequences that have room in the key/value cache, and those that wait for it."""

    def __init__(
        self,
        name: str,
        generator: Generator,
        limits: ModelLimits,
        statistics: Statistics,
        threads: int,
    ) -> None:
        self._name, self.generator, self.limits = name, generator, limits
        self._statistics, self._threads = statistics, threads
        self._waiting: list[GenerationTicket] = []
        self._active: dict[Generation, GenerationTicket] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def offer(self, ticket: GenerationTicket) -> None:
        ticket.settled.add_done_callback(lambda _: self.withdraw(ticket))
        try:
            # It is added only to validate it, so that a bad request is refused without a wait.
            if generation := self.generator.add(ticket.prompt, ticket.options):
                self.generator.drop(generation)
        except InputError as error:
            ticket.settle(explained(error, self._name, self.limits))
        else:
            insort(self._waiting, ticket, key=attrgetter("priority"))

    def withdraw(self, ticket: GenerationTicket) -> None:
        if ticket.generation:
            self._active.pop(ticket.generation, None)
            self.generator.drop(ticket.generation)
        elif ticket in self._waiting:
            self._waiting.remove(ticket)
        ticket.notify()

    def demand(self, now: float) -> Demand | None:
        if self.running:
            return None
        self._admit(now)
        if self._runnable():
            return Demand(self._threads)
        return Demand(not_before=now + _ROOM_POLL_SECONDS) if self._waiting else None

    def take(self, start: Start[Any], now: float) -> "GenerationStep":
        return GenerationStep(
            self, dict(sorted(self._runnable().items(), key=lambda item: item[1].turn))
        )

    def finish(self, step: "GenerationStep") -> None:
        now, statistics = time.monotonic(), self._statistics
        if step.error:
            error = explained(step.error, self._name, self.limits)
            for ticket in step.tickets.values():
                ticket.settle(error)
            return
        statistics.count_run(len(step.tickets), step.seconds)
        for generation, ticket in step.tickets.items():
            ticket.computed += step.seconds
            token = step.tokens.get(generation)
            if isinstance(token, EngineError):
                ticket.settle(explained(token, self._name, self.limits))
            elif token:
                if ticket.last_token_at:
                    statistics.next_tokens.add(now - ticket.last_token_at)
                else:
                    statistics.first_tokens.add(now - ticket.arrived)
                    statistics.prompt_tokens += len(ticket.prompt)
                    statistics.reused_tokens += generation.reused
                ticket.last_token_at = now
                ticket.unread.append(token)
                ticket.notify()
            if generation.finished:
                ticket.settle()

    def _admit(self, now: float) -> None:
        """Give room in order, so that short sequences cannot keep a long one waiting for ever."""
        while self._waiting and len(self._active) < self.limits.max_batch_size:
            ticket = self._waiting[0]
            if not (generation := self.generator.add(ticket.prompt, ticket.options)):
                break
            ticket.generation, ticket.started = generation, now
            self._active[generation] = self._waiting.pop(0)
        for ticket in self._waiting:
            if now > ticket.arrived + self.limits.run_timeout:
                ticket.settle(Overloaded(f"model {self._name!r} is overloaded: its cache is full"))

    def _runnable(self) -> dict[Generation, GenerationTicket]:
        return {
            generation: ticket
            for generation, ticket in self._active.items()
            if len(ticket.unread) < MAX_UNREAD_TOKENS and not ticket.settled.done()
        }


class GenerationStep:
    """One pass: a token for each sequence that is past its prompt, and a piece of the prompts."""

    def __init__(self, lane: GenerationLane, tickets: dict[Generation, GenerationTicket]) -> None:
        self._lane, self.tickets = lane, tickets
        self.tokens: Mapping[Generation, Token | EngineError] = {}
        self.error: Exception | None = None
        self.seconds = 0.0

    def run(self, share: ThreadShare) -> None:
        limits, started = self._lane.limits, time.monotonic()
        options = RunOptions(share=share, timeout=limits.run_timeout, cancelled=self._abandoned)
        try:
            self.tokens = self._lane.generator.step(self.tickets, options=options)
        except Exception as error:
            self.error = error
        self.seconds = time.monotonic() - started

    def finish(self) -> None:
        self._lane.finish(self)
        self.error = None

    def _abandoned(self) -> bool:
        return all(generation.finished for generation in self.tickets)
