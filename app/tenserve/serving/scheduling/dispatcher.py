"""Decides what runs next, where, and on how many threads.

All state here belongs to the event loop. Worker threads only run batches and hand back reports.
"""

import asyncio
import itertools
import math
import time
from bisect import insort
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

from tenserve.errors import CallerGone, DeadlineExceeded, InvalidRequest, ServiceError, Unavailable
from tenserve.serving.model import Report, ServedModel
from tenserve.serving.scheduling.costs import smoothed
from tenserve.serving.scheduling.joining import Batch, Piece, size_of
from tenserve.serving.scheduling.tickets import Call, Ticket
from tenserve_engine import RunOptions, RunResult

# A run that is known to be this short costs less on the event loop than its trip to a thread.
_QUICK_SECONDS = 0.001
# Should its data make it longer after all, these limits stop it, and a thread starts it afresh.
_ON_LOOP_SECONDS = 0.01
_ON_LOOP_BYTES = 4 * 2**20
_OFF_LOOP_SECONDS = 1.0
# Requests are spread over free threads only while each batch keeps this many.
_MIN_SPREAD_REQUESTS = 8
# How long one run may keep all the others waiting before another starts beside it.
_PATIENCE_SECONDS = 0.25

_place = attrgetter("place")


class Scheduler:
    """Shares one budget of threads between all models, which take turns."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._free_threads = threads
        self._max_runs = max(threads, 2)
        self._workers = ThreadPoolExecutor(2 * self._max_runs, "tenserve-run")
        self._running: dict[int, Batch] = {}
        self._waiting: dict[ServedModel, None] = {}
        """The models that have a queue, in the order of their turns."""
        self._turns = itertools.count()
        self._last_start = 0.0
        self._dispatch_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def run(
        self, model: ServedModel, call: Call, caller_gone: Callable[[], Coroutine[Any, Any, None]]
    ) -> Ticket:
        """Queue a call, and return its ticket once that holds the answer."""
        ticket = self._admit(model, call)
        try:
            # The dispatch that is now due comes first, and answers a quick call outright.
            await asyncio.sleep(0)
            if not ticket.future.done():
                await self._wait(model, ticket, caller_gone)
            ticket.future.result()
        finally:
            if not ticket.future.done():
                ticket.future.cancel()
            if ticket.rows_taken < ticket.rows:
                self._withdraw(model, ticket)
        return ticket

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def close(self) -> None:
        """Refuse all that is still queued or running."""
        self._closed = True
        queued = [ticket for model in self._waiting for ticket in model.queue]
        running = [piece.ticket for batch in self._running.values() for piece in batch.pieces]
        for ticket in queued + running:
            _fail(ticket, Unavailable("the server shut down before it could answer"))
        self._workers.shutdown(wait=False)

    def _admit(self, model: ServedModel, call: Call) -> Ticket:
        if self._closed:
            raise Unavailable("the server is shutting down")
        model.check_room()
        now = time.monotonic()
        if call.deadline is not None and call.deadline <= now:
            raise _timed_out()
        loop = asyncio.get_running_loop()
        ticket = Ticket(call, loop.create_future(), now, (call.priority, next(self._turns)))
        ticket.classify(model.batching)
        insort(model.queue, ticket, key=_place)
        self._waiting[model] = None
        self._dispatch_soon(loop)
        return ticket

    async def _wait(
        self,
        model: ServedModel,
        ticket: Ticket,
        caller_gone: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        loop = asyncio.get_running_loop()
        watcher = loop.create_task(caller_gone())
        watcher.add_done_callback(lambda _: _fail(ticket, CallerGone("the caller hung up")))
        timer = None
        if (deadline := ticket.call.deadline) is not None:
            timer = loop.call_later(deadline - time.monotonic(), _fail, ticket, _timed_out())
        try:
            await ticket.future
        finally:
            watcher.cancel()
            if timer:
                timer.cancel()

    def _withdraw(self, model: ServedModel, ticket: Ticket) -> None:
        model.queue.remove(ticket)
        if model.queue:
            self._dispatch_soon(asyncio.get_running_loop())
        else:
            del self._waiting[model]

    def _dispatch_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        """After the requests that have arrived with this one, so that they can share its run."""
        if not self._dispatch_due:
            self._dispatch_due = True
            loop.call_soon(self._dispatch, loop)

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._dispatch_due = False
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._closed:
            return
        slow = []
        for model in list(self._waiting):
            if not self._run_on_loop(model):
                slow.append(model)
            elif model.queue:
                self._dispatch_soon(loop)
        if slow and (wake_at := self._start_workers(loop, slow)) < math.inf:
            delay = max(wake_at - time.monotonic(), 0.001)
            self._timer = loop.call_later(delay, self._dispatch_soon, loop)

    def _run_on_loop(self, model: ServedModel) -> bool:
        now = time.monotonic()
        if now < model.off_loop_until:
            return False
        batch, not_before = model.peek()
        seconds = model.costs.seconds(batch.kind, batch.rows)
        if seconds is None or seconds > _QUICK_SECONDS or now < not_before:
            return False
        if any(piece.ticket.needs_thread for piece in batch.pieces):
            return False
        report = Report()
        memory = min(model.config.max_run_memory, _ON_LOOP_BYTES)
        timeout = min(model.config.run_timeout, _ON_LOOP_SECONDS)
        cpu_started = time.thread_time()
        try:
            model.run(batch, RunOptions(threads=1, timeout=timeout, memory_limit=memory), report)
        except Exception:
            for piece in batch.pieces:
                piece.ticket.needs_thread = True
        else:
            self._take(model, batch, now)
            self._settle(model, report, threads=1)
        if time.thread_time() - cpu_started > _ON_LOOP_SECONDS / 2:
            model.off_loop_until = now + _OFF_LOOP_SECONDS
        return bool(report.runs)

    def _start_workers(self, loop: asyncio.AbstractEventLoop, models: list[ServedModel]) -> float:
        """Start what may start, a batch from each model in turn; return when to look again."""
        now = time.monotonic()
        slots, wake_at = self._free_threads, math.inf
        if slots <= 0:
            runs = len(self._running)
            models = [
                model
                for model in models
                if runs < self._max_runs * (1 if model.running else 2)
                and not _only_finishing(model)
            ]
            if now < self._last_start + _PATIENCE_SECONDS:
                return self._last_start + _PATIENCE_SECONDS if models else math.inf
            slots = 1
        starting: list[tuple[ServedModel, Batch]] = []
        while models and len(starting) < slots:
            model = models.pop(0)
            share = math.ceil(len(model.queue) * (len(models) + 1) / (slots - len(starting)))
            batch, not_before = model.peek(max(share, _MIN_SPREAD_REQUESTS))
            if now < not_before:
                wake_at = min(wake_at, not_before)
                continue
            self._take(model, batch, now)
            starting.append((model, batch))
            # The pieces of a lone request run one after another, each on all the threads.
            if model.queue and model.queue[0] is not batch.head:
                models.append(model)
        for index, (model, batch) in enumerate(starting):
            self._last_start = now
            self._start(loop, model, batch, max(self._free_threads // (len(starting) - index), 1))
        return min(wake_at, now + _PATIENCE_SECONDS) if starting and self._waiting else wake_at

    def _take(self, model: ServedModel, batch: Batch, now: float) -> None:
        """Take a batch's rows off the queue, and send the model to the back of the line."""
        for ticket, _, stop in batch.pieces:
            ticket.rows_taken = stop
            ticket.started = ticket.started or now
        model.queue = [ticket for ticket in model.queue if ticket.rows_taken < ticket.rows]
        head = batch.head
        if head.rows_taken < head.rows:
            # The rest of a large request lets those behind it have a turn.
            head.place = (head.call.priority, next(self._turns))
            model.queue.sort(key=_place)
        del self._waiting[model]
        if model.queue:
            self._waiting[model] = None

    def _start(
        self, loop: asyncio.AbstractEventLoop, model: ServedModel, batch: Batch, threads: int
    ) -> None:
        report = Report()

        def work() -> None:
            try:
                model.run_to_the_end(batch, threads, report)
            finally:
                if not self._closed:
                    loop.call_soon_threadsafe(finish)

        def finish() -> None:
            self._free_threads += threads
            model.running -= 1
            del self._running[id(batch)]
            self._dispatch_soon(loop)
            self._settle(model, report, threads)

        self._free_threads -= threads
        model.running += 1
        self._running[id(batch)] = batch
        self._workers.submit(work)

    def _settle(self, model: ServedModel, report: Report, threads: int) -> None:
        for batch, seconds, cpu_seconds in report.runs:
            head = batch.head
            model.statistics.count_run(batch.rows, seconds)
            if not head.call.inspects:
                # CPU time, since waiting for the interpreter's lock would make any run look long.
                model.costs.record(batch.kind, batch.rows, cpu_seconds)
                if batch.outputs != head.call.outputs:
                    model.costs.record(head.kind, batch.rows, cpu_seconds)
                each = seconds * threads / self._threads / len(batch.pieces)
                model.seconds_per_request = smoothed(model.seconds_per_request, each)
            for piece in batch.pieces:
                piece.ticket.computed += seconds
        for piece, outcome in report.outcomes:
            if isinstance(outcome, ServiceError):
                _fail(piece.ticket, outcome)
            elif not piece.ticket.future.done():
                _deliver(model, piece, outcome)


def _only_finishing(model: ServedModel) -> bool:
    """Whether all that it has waiting is the rest of a request that is running."""
    head = model.queue[0]
    return len(model.queue) == 1 and head.rows_taken > head.rows_done


def _deliver(model: ServedModel, piece: Piece, result: RunResult) -> None:
    ticket, start, stop = piece
    ticket.parts[start] = result
    ticket.rows_done += stop - start
    ticket.output_bytes += size_of(result.values())
    if ticket.output_bytes > (limit := model.config.max_output_size):
        message = f"the outputs pass the limit of {limit.human_readable()}; ask for less at once"
        _fail(ticket, InvalidRequest(message))
    elif ticket.rows_done == ticket.rows:
        ticket.future.set_result(None)


def _fail(ticket: Ticket, error: ServiceError) -> None:
    if not ticket.future.done():
        ticket.future.set_exception(error)


def _timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("the request's timeout expired before it was answered")
