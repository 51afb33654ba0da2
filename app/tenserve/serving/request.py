"""One request for a model, from its admission to its answer."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from tenserve.errors import (
    CallerGone,
    DeadlineExceeded,
    InvalidRequest,
    ServiceError,
    as_service_error,
)
from tenserve.serving.access import Access, Permission
from tenserve.serving.calls import Answer, Call, Caller, SequenceStep
from tenserve.serving.model import ServedModel
from tenserve.serving.pipelines import Pipeline
from tenserve.serving.repository.config import PipelineStep
from tenserve.serving.repository.repository import Repository
from tenserve.serving.reshapes import reshape_values
from tenserve.serving.scheduling.batches import RowTicket
from tenserve.serving.scheduling.compute_lane import Computation
from tenserve.serving.scheduling.dispatcher import Dispatcher
from tenserve.serving.scheduling.joining import rejoined
from tenserve.serving.scheduling.lane import Lane, Ticket
from tenserve.serving.sequences import Sequences
from tenserve.serving.statistics import Usage
from tenserve.wire.values import list_names
from tenserve_engine import InputError

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from tenserve.serving.tracing import Tracer

T = TypeVar("T")

DEFAULT_PRIORITY = 5
_QUICKLY_JOINED_BYTES = 2**20


class Core(NamedTuple):
    """The parts of the service that every request uses."""

    repository: Repository
    dispatcher: Dispatcher
    access: Access
    in_flight: set["Request"]
    tracer: "Tracer | None"


class Request:
    """A context in which a caller uses one model, under all of the service's limits.

    Entering it leases the model and passes admission. Leaving it counts the outcome.
    """

    model: ServedModel

    def __init__(self, core: Core, name: str, version: str | None, caller: Caller) -> None:
        self._core, self._address, self.caller = core, (name, version), caller
        self.priority = DEFAULT_PRIORITY
        """Requests with a lower number run first."""
        self.arrived, self.deadline = caller.arrived, math.inf
        self.sequence: SequenceStep | None = None
        self.usage = Usage()
        self._awaited: set[Ticket] = set()
        self._error: ServiceError | None = None
        self._hang_up: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._span: Span | None = None
        self._parent_span: Span | None = None

    async def __aenter__(self) -> Self:
        if tracer := self._core.tracer:
            self._span = tracer.begin(self.caller, self.arrived, self._parent_span)
        try:
            self.model = model = await self._core.repository.lease(*self._address)
        except BaseException as error:
            self._end_span(None, error)
            raise
        self._core.in_flight.add(self)
        self.caller.model_version = self.caller.model_version or model.version
        try:
            self._admit(model.waiting)
        except ServiceError as error:
            self._end(error)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    def set_timeout(self, seconds: float) -> None:
        """Give the request up so long after it arrived. Any thread may call this."""
        self.deadline = min(self.deadline, self.caller.arrived + seconds)

    def check(self) -> None:
        """Raise if the request has been given up. Any thread may call this."""
        if self._error:
            raise self._error
        if self.deadline < math.inf and time.monotonic() >= self.deadline:
            raise _timed_out()

    def reserve(self, size: int) -> None:
        """Check the request, and take room for bytes that it will allocate, from any thread."""
        self.check()
        if size:
            self.caller.hold.reserve_decoded(size)

    def release(self, size: int) -> None:
        """Give back room that was reserved, or that an answer held."""
        self.caller.hold.release(size)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Reserve room for bytes that are needed only within the context."""
        self.reserve(size)
        try:
            yield
        finally:
            self.release(size)

    def abort(self, error: ServiceError) -> None:
        """Give the request up: its waits end with this error, and its work is dropped."""
        self._error = self._error or error
        for ticket in self._awaited:
            ticket.settle(self._error)

    async def compute(self, function: Callable[..., T], *arguments: Any, quick: bool = False) -> T:
        """Call a function on one of the service's threads or, if it is `quick`, at once."""
        if quick:
            return function(*arguments)
        computation = Computation(partial(function, *arguments))
        await self.wait(self.model.computations, [computation])
        return computation.result

    async def infer(self, call: Call) -> Answer:
        """Run a call, with the reshapes and the sequence state that its model is configured for."""
        model = self.model
        if reshapes := model.config.reshapes:
            reshape_values(call.inputs, reshapes, inward=True)
        if self.sequence and model.sequences is not None:
            answer = await self._infer_in_sequence(call, model.sequences, self.sequence)
        else:
            (answer,) = await self.infer_all([call])
        if reshapes:
            reshape_values(answer.values, reshapes, inward=False)
        return answer

    async def infer_all(self, calls: Sequence[Call]) -> list[Answer]:
        """Queue some calls together, and return their answers. One that fails fails them all."""
        model, usage = self.model, self.usage
        for call in calls:
            call.outputs = call.outputs or model.output_names
            if not call.outputs <= model.output_names:
                await self._check_inner_values(call)
            elif not call.inputs.keys() >= model.required_inputs:
                raise _missing_inputs(model, call)
        if model.pipeline:
            return [await self._infer_by_steps(call, model.pipeline) for call in calls]
        now = time.monotonic()
        if not usage.first_queued:
            # The queue may have filled while the body was read.
            self._admit(len(model.rows))
            usage.first_queued = now
        tickets = [model.rows.ticket(call, self.caller.hold, self.priority, now) for call in calls]
        if model.config.queue_timeout:
            await self._wait_with_queue_timeout(tickets, model.config.queue_timeout)
        else:
            await self.wait(model.rows, tickets)
        answers = []
        for ticket in tickets:
            usage.rows += ticket.shape.rows
            if len(ticket.results) > 1:
                await self._rejoin(ticket)
            answers.append(Answer(ticket.results[0], ticket.reserved, ticket.computed))
        if tickets:
            usage.seconds_queued += tickets[0].started - now
            usage.seconds_computed += tickets[0].computed
        usage.last_answered = time.monotonic()
        return answers

    async def wait(self, lane: Lane, tickets: Sequence[Ticket]) -> None:
        """Queue tickets in a lane until all are answered, one fails, or the request is given up."""
        self.enqueue(lane, tickets)
        try:
            # The dispatch that is now due comes first, and answers a quick call outright.
            await asyncio.sleep(0)
            for ticket in tickets:
                if not ticket.settled.done():
                    self.watch()
                    await ticket.settled
                if ticket.error:
                    raise ticket.error
        except BaseException:
            self.withdraw(lane, tickets)
            raise
        self._awaited.difference_update(tickets)

    def enqueue(self, lane: Lane, tickets: Sequence[Ticket]) -> None:
        """Offer tickets to a lane. If the request is given up, they are settled with the reason."""
        self.check()
        for ticket in tickets:
            lane.offer(ticket)
        self._awaited.update(tickets)
        self._core.dispatcher.wake(lane)

    def wake(self, lane: Lane) -> None:
        self._core.dispatcher.wake(lane)

    def withdraw(self, lane: Lane, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            ticket.settle()
            # The error's traceback leads back to it, and a cycle would keep the data alive.
            ticket.error = None
            lane.withdraw(ticket)
        self._awaited.difference_update(tickets)
        self._core.dispatcher.wake(lane)

    def watch(self) -> None:
        """Abort at a hang-up or at the deadline. A request that never waits is spared the cost."""
        if self._hang_up is None:
            self._hang_up = self.caller.hang_up()
            self._hang_up.add_done_callback(self._on_hang_up)
        if self._timer is None and self.deadline < math.inf:
            delay = self.deadline - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self.abort, _timed_out())

    def _admit(self, waiting: int) -> None:
        """Raise `Overloaded` if the model's queue, with so many waiting, takes no more."""
        if waiting:
            self.model.rows.admission.check(waiting, time.monotonic())

    def _on_hang_up(self, _: object) -> None:
        self.abort(CallerGone("the caller hung up"))

    def _end(self, error: BaseException | None) -> None:
        self._core.in_flight.discard(self)
        self.model.release()
        if self._hang_up:
            self._hang_up.remove_done_callback(self._on_hang_up)
        if self._timer:
            self._timer.cancel()
        if self._error and self._error is not error:
            # Its traceback leads back here, and that cycle would keep a replaced model in memory.
            self._error.__traceback__ = None
        statistics, arrived, now = self.model.statistics, self.arrived, time.monotonic()
        if error is None:
            statistics.count_success(self.usage, arrived, now)
        else:
            statistics.count_failure(_reported_error(error).reason, now - arrived)
        if self._span:
            self._end_span(self.model, error)

    def _end_span(self, model: ServedModel | None, cause: BaseException | None) -> None:
        tracer, span = self._core.tracer, self._span
        if tracer is None or span is None:
            return
        error = None if cause is None else _reported_error(cause)
        attributes = {} if self._parent_span else self.caller.span_attributes(error)
        if model:
            attributes["tenserve.model.name"] = model.name
            attributes["tenserve.model.version"] = model.version
            attributes["tenserve.rows"] = self.usage.rows
            if not model.pipeline:
                tracer.add_stages(span, self.usage)
        tracer.end(span, attributes, error)

    async def _wait_with_queue_timeout(self, tickets: list[RowTicket], seconds: float) -> None:
        def expire() -> None:
            if not any(ticket.started for ticket in tickets):
                self.abort(DeadlineExceeded(f"the request waited for the limit of {seconds:g} s"))

        timer = asyncio.get_running_loop().call_later(seconds, expire)
        try:
            await self.wait(self.model.rows, tickets)
        finally:
            timer.cancel()

    async def _infer_in_sequence(
        self, call: Call, sequences: Sequences, step: SequenceStep
    ) -> Answer:
        """Wait for the sequence's earlier steps, then run the call with their state."""
        turn = sequences.join(step)
        try:
            if not turn.ticket.settled.done():
                self._awaited.add(turn.ticket)
                self.watch()
                await turn.ticket.settled
            self.check()
            asked = call.outputs or self.model.stateless_outputs
            call.outputs = asked | sequences.outputs
            sequences.supply(turn, call)
            (answer,) = await self.infer_all([call])
            sequences.commit(turn, answer.values)
        finally:
            sequences.leave(turn)
        for name in call.outputs - asked:
            del answer.values[name]
        return answer

    async def _infer_by_steps(self, call: Call, pipeline: Pipeline) -> Answer:
        """Run a pipeline. Each step is a request to its own model, and joins its batches."""

        async def run_step(step: PipelineStep, step_call: Call) -> Answer:
            request = Request(self._core, step.model, step.version_name, self.caller)
            request.priority, request.deadline = self.priority, self.deadline
            request.arrived, request.sequence = time.monotonic(), self.sequence
            request._parent_span = self._span
            async with request:
                answer = await request.infer(step_call)
            self.usage.rows = max(self.usage.rows, request.usage.rows)
            return answer

        if call.profile or call.trace_nan:
            raise InvalidRequest("a pipeline has no profile or NaN trace; ask its steps' models")
        self.usage.first_queued = started = time.monotonic()
        # In a sequence every step must run, or its state would fall behind.
        answer, spare = await pipeline.run(call, run_step, runs_all=self.sequence is not None)
        self.release(spare)
        self.usage.last_answered = now = time.monotonic()
        self.usage.seconds_computed += now - started
        self.model.statistics.count_run(max(self.usage.rows, 1), now - started)
        return answer

    async def _check_inner_values(self, call: Call) -> None:
        """Only an admin may ask for values other than outputs. The engine checks their inputs."""
        engine, inner = self.model.engine, sorted(call.outputs - self.model.output_names)
        try:
            await self.compute(lambda: [engine.spec(name) for name in inner])
        except InputError as error:
            outputs = list_names(engine.outputs)
            raise InvalidRequest(f"{error!s:.500} (the outputs are {outputs})") from None
        action = "asking for weights or intermediate values"
        self._core.access.require(self.caller, Permission.ADMIN, action)

    async def _rejoin(self, ticket: RowTicket) -> None:
        results = [ticket.results[row] for row in sorted(ticket.results)]
        quick = ticket.output_bytes <= _QUICKLY_JOINED_BYTES
        whole = await self.compute(rejoined, results, self.model.engine.batching, quick=quick)
        ticket.results = {0: whole}


def _reported_error(cause: BaseException) -> ServiceError:
    """The error that a request ended with. A cancellation means that its caller has gone."""
    return as_service_error(cause) if isinstance(cause, Exception) else CallerGone()


def _missing_inputs(model: ServedModel, call: Call) -> InvalidRequest:
    names = model.required_inputs - call.inputs.keys()
    missing = [spec for spec in model.settable_inputs if spec.name in names]
    needed = ", ".join(f"{spec.name!r} ({spec})" for spec in missing)
    is_state = model.sequences is not None and all(
        s.name in model.sequences.inputs for s in missing
    )
    remedy = "; with a sequence_id the server supplies it" if is_state else ""
    return InvalidRequest(f"missing input {needed}; got {list(call.inputs)}{remedy}")


def _timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("the request's timeout expired before it was answered")
