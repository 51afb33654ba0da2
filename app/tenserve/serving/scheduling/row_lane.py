"""The lane for plain calls of a model, which it merges into batches and cuts to fit them."""

import itertools
import logging
import math
import sys
import time
from bisect import insort
from collections import deque
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.serving.budget import Hold, no_room, size_of
from tenserve.serving.calls import Call
from tenserve.serving.scheduling.admission import Admission
from tenserve.serving.scheduling.batches import Batch, BatchLimits, Piece, RowTicket, next_batch
from tenserve.serving.scheduling.costs import Costs
from tenserve.serving.scheduling.failures import explained, retries
from tenserve.serving.scheduling.joining import Joiner, Shape, Solo, UnevenOutput
from tenserve.serving.scheduling.lane import Lane
from tenserve.serving.scheduling.policy import Demand, Start
from tenserve.serving.statistics import Statistics
from tenserve.settings import ModelLimits
from tenserve_engine import Estimate, InputError, Model, RunOptions, RunResult, ThreadShare

_log = logging.getLogger(__name__)

_FIRST_BATCH_ROWS = 8
_MIN_BATCH_ROWS = 2
# A queue is spread over free threads only while each batch keeps this many requests.
_MIN_SPREAD_REQUESTS = 8
# A run that is known to be this short costs less on the event loop than its trip to a thread.
_QUICK_SECONDS = 0.001
# A batch may take longer, since the loop spends more than this on each of its requests anyway.
_QUICK_SECONDS_PER_REQUEST = 0.0001
# Should its data make it longer after all, these limits stop it, and a thread starts it afresh.
_ON_LOOP_SECONDS = 0.01
_ON_LOOP_BYTES = 4 * 2**20
_OFF_LOOP_SECONDS = 1.0
# Outputs above this size are reserved before the run, and copied out of a merged one.
_LARGE_OUTPUT = 2**16
_REMEMBERED_SIGNATURES = 512
_ROOM_POLL_SECONDS = 0.01

_place = attrgetter("place")


class RowLane(Lane):
    """One model's calls, most urgent first."""

    def __init__(
        self,
        name: str,
        engine: Model,
        joiners: list[Joiner],
        limits: ModelLimits,
        statistics: Statistics,
        threads: int,
    ) -> None:
        self._name, self._engine, self._limits = name, engine, limits
        self._statistics, self._threads = statistics, threads
        self._all_outputs = frozenset(spec.name for spec in engine.outputs)
        self._solo = Solo(engine)
        self.joiners = joiners
        """The ways in which its calls may share a run, best first."""
        self.admission = Admission(name, limits)
        self.costs = Costs()
        self._queue: list[RowTicket] = []
        self._retries: deque[Batch] = deque()
        """Batches to run again after a failure. They go before the queue."""
        self._known: dict[Hashable, tuple[Shape, Estimate | None]] = {}
        self._no_estimate = Estimate(peak_bytes=0, output_bytes=0, threads=threads)
        self._shares_inputs = None in engine.batching.input_axes.values()
        self._turns = itertools.count()
        self._off_loop_until = 0.0
        self._unforeseen_memory = 0
        """The memory that recent runs turned out to need, where that passed their estimates."""

    def __len__(self) -> int:
        return len(self._queue) + len(self._retries)

    def ticket(self, call: Call, hold: Hold, priority: int, now: float) -> RowTicket:
        """A ticket to offer. Raises `InvalidRequest` if its shapes already rule it out."""
        inspects = call.profile or call.trace_nan or not call.outputs <= self._all_outputs
        signature = None if inspects else self._signature(call)
        if (known := self._known.get(signature)) is None:
            known = (
                self._solo.classify(call) if inspects else self._classify(call),
                self._estimate(call),
            )
            if signature and known[1]:
                if len(self._known) >= _REMEMBERED_SIGNATURES:
                    self._known.clear()
                self._known[signature] = known
        shape, estimate = known
        place = priority, next(self._turns)
        ticket = RowTicket(call, shape, estimate or self._no_estimate, hold, place, now)
        ticket.inspects = inspects
        ticket.needs_thread = inspects or call.is_large or estimate is None
        return ticket

    def offer(self, ticket: RowTicket) -> None:
        insort(self._queue, ticket, key=_place)

    def withdraw(self, ticket: RowTicket) -> None:
        if ticket.rows_taken < ticket.shape.rows:
            ticket.rows_taken = ticket.shape.rows
            self._queue.remove(ticket)

    def run_on_loop(self, now: float) -> bool:
        if not self._queue or self._retries or now < self._off_loop_until:
            return False
        if self._queue[0].needs_thread or not (batch := self._next_batch(1, now)):
            return False
        cost = self.costs.thread_seconds(batch.kind, batch.size)
        allowed = _QUICK_SECONDS + _QUICK_SECONDS_PER_REQUEST * (len(batch.pieces) - 1)
        if (
            cost is None
            or cost > min(allowed, _ON_LOOP_SECONDS / 2)
            or now < self._not_before(batch)
        ):
            return False
        if any(piece.ticket.needs_thread for piece in batch.pieces):
            return False
        batch.timeout = _ON_LOOP_SECONDS
        run = BatchRun(self, batch, _ON_LOOP_BYTES)
        run.run(None)
        if run.thread_seconds > _ON_LOOP_SECONDS / 2:
            self._off_loop_until = now + _OFF_LOOP_SECONDS
        if run.error:
            for piece in batch.pieces:
                piece.ticket.needs_thread = True
            return False
        self._dequeue(batch, now)
        self.finish(run)
        return True

    def demand(self, now: float) -> Demand | None:
        while self._retries and self._retries[0].abandoned():
            self._retries.popleft()
        if self._retries:
            return self._demand_of(self._retries[0], len(self._retries))
        waiting = len(self._queue)
        # The pieces of a lone call run one after another, each on all the threads.
        if not waiting or (waiting == 1 and self._queue[0].rows_taken > self._queue[0].rows_done):
            return None
        if not (batch := self._next_batch(self._threads, now)):
            return Demand(not_before=now + _ROOM_POLL_SECONDS)
        runs = math.ceil(waiting / min(len(batch.pieces), _MIN_SPREAD_REQUESTS))
        return self._demand_of(batch, runs)._replace(not_before=self._not_before(batch))

    def take(self, start: Start[Any], now: float) -> "BatchRun":
        if self._retries:
            return BatchRun(self, self._retries.popleft(), start.memory)
        share = max(math.ceil(len(self._queue) / start.spread), _MIN_SPREAD_REQUESTS)
        batch = self._next_batch(start.threads, now, share)
        assert batch, "the lane demanded a run"
        self._dequeue(batch, now)
        return BatchRun(self, batch, start.memory)

    def execute(self, batch: Batch, memory: int, share: ThreadShare | None) -> list[RunResult]:
        """Run a batch: on the event loop's one thread if it has no share. It changes no state."""
        call, limits = batch.head.call, self._limits
        options = RunOptions(
            threads=None if share else 1,
            share=share,
            cancelled=batch.abandoned if share else None,
            timeout=min(limits.run_timeout, batch.timeout),
            memory_limit=min(limits.max_run_memory, memory),
            profile=call.profile,
            trace_nan=call.trace_nan,
        )
        parts = [piece.rows for piece in batch.pieces]
        return parts[0].shape.joiner.run(parts, self._names(batch.outputs), options)

    def finish(self, run: "BatchRun") -> None:
        batch = run.batch
        if run.error:
            self._recover(batch, run.error, run.memory)
            return
        self._statistics.count_run(batch.rows, run.seconds)
        if not batch.head.inspects:
            self.costs.record(batch.kind, batch.size, run.thread_seconds)
            if batch.outputs is not batch.head.call.outputs:
                self.costs.record(batch.head.kind, batch.size, run.thread_seconds)
            self.admission.record(run.seconds * run.threads / self._threads / len(batch.pieces))
        self._unforeseen_memory -= self._unforeseen_memory // 16
        for piece, result, size in zip(batch.pieces, run.results, run.sizes, strict=True):
            if piece.is_awaited:
                piece.ticket.computed += run.seconds
                self._deliver(piece, result, size)

    def _signature(self, call: Call) -> Hashable:
        """The key under which a call's shape and estimate are cached; None if they cannot be."""
        if self._shares_inputs or len(call.inputs) != len(self._engine.inputs):
            return None
        try:
            return call.outputs, tuple(
                [(name, x.dtype, x.shape) for name, x in call.inputs.items()]
            )
        except AttributeError:  # A sequence or a map.
            return None

    def _estimate(self, call: Call) -> Estimate | None:
        try:
            estimate = self._engine.estimate(call.inputs, self._names(call.outputs))
        except InputError as error:
            raise explained(error, self._name, self._limits) from None
        if estimate and estimate.output_bytes > self._limits.max_output_size:
            raise self._too_much_output()
        return estimate

    def _classify(self, call: Call) -> Shape:
        for joiner in self.joiners:
            if shape := joiner.classify(call):
                return shape
        return self._solo.classify(call)

    def _names(self, outputs: frozenset[str]) -> list[str] | None:
        return None if outputs == self._all_outputs else sorted(outputs)

    def _next_batch(self, threads: int, now: float, requests: int = sys.maxsize) -> Batch | None:
        """The next batch for so many threads, still queued; None if no call has room to answer."""
        tickets = self._with_room(now)
        if (head := next(tickets, None)) is None:
            return None
        limits, shape = self._limits, head.shape
        if len(self._queue) == 1 and shape.rows == 1:
            return Batch.of([Piece.of(head, 0, 1)])
        size = self.costs.size_within(head.kind, threads * limits.max_batch_ms / 1000)
        if size is None:
            # Whoever sets a delay wants large batches from the start.
            size = sys.maxsize if limits.batch_delay_ms else _FIRST_BATCH_ROWS * shape.row_size
        size = max(size, _MIN_BATCH_ROWS * shape.row_size)
        if peak := head.estimate.peak_bytes:
            size = min(size, limits.max_run_memory * shape.rows * shape.row_size // peak)
        requests = sys.maxsize if limits.batch_delay_ms else requests
        return next_batch(head, tickets, BatchLimits(limits.max_batch_size, size, requests))

    def _with_room(self, now: float) -> Iterator[RowTicket]:
        """The queued calls whose outputs fit the budget. One that finds no room for long fails."""
        for ticket in self._queue:
            size = ticket.estimate.output_bytes
            if size <= _LARGE_OUTPUT or ticket.reserved:
                yield ticket
            elif ticket.hold.try_reserve(size):
                ticket.reserved = size
                yield ticket
            elif self.running:
                ticket.short_of_room_since = math.inf
            else:
                ticket.short_of_room_since = min(ticket.short_of_room_since, now)
                if now > ticket.short_of_room_since + self._limits.max_queue_ms / 1000:
                    ticket.settle(no_room())

    def _not_before(self, batch: Batch) -> float:
        """The time at which a batch stops waiting to fill, under `batch_delay_ms`."""
        limits, head = self._limits, batch.head
        if not limits.batch_delay_ms or head.shape.key is None:
            return -math.inf
        fitting = self.costs.size_within(head.kind, self._threads * limits.max_batch_ms / 1000)
        is_cut = batch.rows < head.shape.rows or head.rows_taken
        if is_cut or batch.rows >= limits.max_batch_size or batch.size >= (fitting or math.inf):
            return -math.inf
        return head.arrived + limits.batch_delay_ms / 1000

    def _demand_of(self, batch: Batch, runs: int) -> Demand:
        threads = sum(piece.ticket.estimate.threads for piece in batch.pieces)
        memory = max(batch.memory + batch.memory // 2, self._unforeseen_memory)
        return Demand(min(threads, self._threads), min(memory, self._limits.max_run_memory), runs)

    def _dequeue(self, batch: Batch, now: float) -> None:
        for ticket, rows in batch.pieces:
            ticket.rows_taken = rows.stop
            ticket.started = ticket.started or now
        self._queue = [ticket for ticket in self._queue if ticket.rows_taken < ticket.shape.rows]
        head = batch.head
        if head.rows_taken < head.shape.rows:
            # The rest of a large call lets those behind it have a turn.
            head.place = (head.place[0], next(self._turns))
            self._queue.sort(key=_place)

    def _deliver(self, piece: Piece, result: RunResult, size: int) -> None:
        ticket, (_, shape, start, stop) = piece
        ticket.results[start] = result
        ticket.rows_done += stop - start
        ticket.output_bytes += size
        if ticket.output_bytes > self._limits.max_output_size:
            ticket.settle(self._too_much_output())
            return
        if ticket.output_bytes > ticket.reserved:
            if not ticket.hold.try_reserve(ticket.output_bytes - ticket.reserved):
                ticket.settle(no_room())
                return
            ticket.reserved = ticket.output_bytes
        if ticket.rows_done == shape.rows:
            ticket.settle()

    def _recover(self, batch: Batch, error: Exception, memory: int) -> None:
        if not any(piece.is_awaited for piece in batch.pieces):
            return
        if isinstance(error, UnevenOutput):
            _log.error("%s will merge no more requests: %s", self._name, error)
            self._stop_merging(batch)
        elif again := retries(batch, error, memory, self._limits):
            if again[0].memory > batch.memory:
                self._unforeseen_memory = again[0].memory
            self._retries.extendleft(reversed(again))
        else:
            batch.head.settle(explained(error, self._name, self._limits))

    def _stop_merging(self, failed: Batch) -> None:
        """Start every call again by itself, since the proof that joined them was wrong."""
        self.joiners = []
        self._known.clear()
        taken = (piece.ticket for batch in (failed, *self._retries) for piece in batch.pieces)
        tickets = {*self._queue, *(ticket for ticket in taken if not ticket.settled.done())}
        for ticket in tickets:
            ticket.restart(self._solo.classify(ticket.call))
        self._queue = sorted(tickets, key=_place)
        self._retries.clear()

    def _too_much_output(self) -> InvalidRequest:
        limit = self._limits.max_output_size.human_readable()
        return InvalidRequest(f"the outputs pass the limit of {limit}; ask for less at once")


class BatchRun:
    """One run of a batch, and how it went."""

    def __init__(self, lane: RowLane, batch: Batch, memory: int) -> None:
        self._lane, self.batch, self.memory = lane, batch, memory
        self.results: list[RunResult] = []
        self.sizes: list[int] = []
        self.error: Exception | None = None
        self.seconds = self.thread_seconds = 0.0
        self.threads = 1.0

    def run(self, share: ThreadShare | None) -> None:
        threads = share.threads if share else 1
        started, cpu_started = time.monotonic(), time.thread_time()
        try:
            self.results = self._lane.execute(self.batch, self.memory, share)
            self.sizes = [size_of(result.values()) for result in self.results]
            if len(self.results) > 1 and sum(self.sizes) > _LARGE_OUTPUT * len(self.sizes):
                _detach(self.results)
        except Exception as error:
            self.error = error
        self.threads = (threads + share.threads) / 2 if share else 1
        self.seconds = time.monotonic() - started
        # CPU time, since waiting for the interpreter's lock would make any run look long.
        self.thread_seconds = (time.thread_time() - cpu_started) * self.threads

    def finish(self) -> None:
        self._lane.finish(self)
        # The error's traceback leads back here, and a cycle would keep the run's data alive.
        self.error = None


def _detach(results: list[RunResult]) -> None:
    """Copy each caller's rows, so that one slow reader does not keep the whole batch in memory."""
    for result in results:
        for name, value in result.items():
            if isinstance(value, np.ndarray) and value.base is not None:
                result[name] = value.copy()
