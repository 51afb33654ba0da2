"""One version of a model in service: the engine's model, its limits and its queue."""

import logging
import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from tenserve.errors import DeadlineExceeded, InvalidRequest, Overloaded, ServiceError, SetupError
from tenserve.serving.repository.config import ModelConfig
from tenserve.serving.repository.discovery import ModelFile
from tenserve.serving.scheduling.costs import Costs
from tenserve.serving.scheduling.joining import Batch, Piece, UnevenOutput, next_batch, size_of
from tenserve.serving.scheduling.tickets import Ticket
from tenserve.serving.statistics import Statistics
from tenserve_engine import EngineError, InputError, Model, RunCancelled, RunOptions, RunResult

_log = logging.getLogger(__name__)

_BURST_REQUESTS = 128
_OVERLOADED_SECONDS = 1.0
_FIRST_BATCH_ROWS = 8
_MIN_BATCH_ROWS = 2
_WARM_UP_SECONDS = 10
_WARM_UP_BYTES = 64 * 2**20


@dataclass(slots=True)
class Report:
    """What became of a batch."""

    outcomes: list[tuple[Piece, RunResult | ServiceError]] = field(default_factory=list)
    runs: list[tuple[Batch, float, float]] = field(default_factory=list)
    """Each run that succeeded, with its seconds on the clock and of its thread's CPU time."""


class ServedModel:
    """Requests hold on to this, so those in flight during a reload finish on the old model."""

    def __init__(
        self, file: ModelFile, engine: Model, config: ModelConfig, statistics: Statistics
    ) -> None:
        self.file = file
        self.name = file.name
        self.version = str(file.version)
        self.engine = engine
        self.config = config
        self.statistics = statistics
        self.metadata = engine.metadata
        self.inputs = engine.inputs
        self.outputs = {spec.name: spec for spec in engine.outputs}
        self.output_names = frozenset(self.outputs)
        self.required_inputs = {spec.name for spec in self.inputs if spec.kind != "optional"}
        self.batching = engine.batching if engine.batching.safe and config.batching else None
        """None if its requests are never merged."""
        if unknown := config.labels.keys() - self.outputs.keys():
            raise SetupError(
                f"labels are given for {min(unknown)!r}, but the outputs are {list(self.outputs)}"
            )

        self.queue: list[Ticket] = []
        self.running = 0
        self.costs = Costs()
        self.seconds_per_request: float | None = None
        """How fast its queue drains when it has every thread."""
        self.off_loop_until = 0.0
        self._overloaded_until = 0.0

    @property
    def max_batch_size(self) -> int:
        """As Triton means it: 0 unless every input and output has the batch as its first axis."""
        batching = self.batching
        if batching and {*batching.input_axes.values(), *batching.output_axes.values()} == {0}:
            return self.config.max_batch_size
        return 0

    def warm_up(self) -> None:
        """Compile, pack and run once. Made-up inputs may not suit a model, which is no fault."""
        self.engine.prepare()
        options = RunOptions(
            timeout=min(self.config.run_timeout, _WARM_UP_SECONDS),
            memory_limit=self.config.max_run_memory,
        )
        try:
            inputs = self.engine.example_inputs()
            if size_of(inputs.values()) <= _WARM_UP_BYTES:
                self.engine.run(inputs, options=options)
        except EngineError as error:
            _log.debug("%s was not warmed up: %s", self.name, error)

    def check_room(self) -> None:
        """A burst may make a long queue. Once one overflows, the queue is kept short."""
        waiting, now = len(self.queue), time.monotonic()
        too_slow = waiting * (self.seconds_per_request or 0) * 1000 > self.config.max_queue_ms
        if waiting >= self.config.max_queue_size or (
            too_slow and (waiting >= _BURST_REQUESTS or now < self._overloaded_until)
        ):
            self._overloaded_until = now + _OVERLOADED_SECONDS
            raise Overloaded(f"model {self.name!r} is overloaded: {waiting} requests are waiting")

    def peek(self, max_requests: int = sys.maxsize) -> tuple[Batch, float]:
        """The next batch, still in the queue, and the time before which it should not start."""
        config, head = self.config, self.queue[0]
        fitting = self.costs.rows_within(head.kind, config.max_batch_ms / 1000)
        if fitting is None:
            # Whoever sets a delay wants large batches from the start.
            fitting = config.max_batch_size if config.batch_delay_ms else _FIRST_BATCH_ROWS
        rows = min(max(fitting, _MIN_BATCH_ROWS), config.max_batch_size)
        if not config.batch_delay_ms:
            return next_batch(self.queue, rows, max_requests), -math.inf
        batch = next_batch(self.queue, rows, sys.maxsize)
        may_grow = head.divisible and batch.rows < rows and head.rows <= rows
        return batch, head.arrived + config.batch_delay_ms / 1000 if may_grow else -math.inf

    def run(self, batch: Batch, options: RunOptions, report: Report) -> None:
        """Run a batch once, and add it to the report if that works."""
        outputs = None if batch.outputs == self.output_names else sorted(batch.outputs)

        def run_engine(inputs: dict[str, Any]) -> RunResult:
            return self.engine.run(inputs, outputs=outputs, options=options)

        started, cpu_started = time.monotonic(), time.thread_time()
        results = batch.run(self.engine.batching, run_engine)
        report.runs.append((batch, time.monotonic() - started, time.thread_time() - cpu_started))
        report.outcomes += zip(batch.pieces, results, strict=True)

    def run_to_the_end(self, batch: Batch, threads: int, report: Report) -> None:
        """Run a batch, and then halves of what failed, until only the culprits are left."""
        call = batch.head.call
        options = RunOptions(
            threads=threads,
            cancelled=batch.abandoned,
            timeout=self.config.run_timeout,
            memory_limit=self.config.max_run_memory,
            profile=call.profile,
            trace_nan=call.trace_nan,
        )
        try:
            return self.run(batch, options, report)
        except Exception as error:
            if isinstance(error, UnevenOutput):
                _log.error("%s will merge no more requests: %s", self.name, error)
                self.batching = None
            waiting = [piece for piece in batch.pieces if not piece.ticket.future.done()]
            if waiting and len(batch.pieces) == 1:
                return report.outcomes.append((waiting[0], self._explained(error)))
        middle = len(waiting) // 2
        for half in filter(None, (waiting[:middle], waiting[middle:])):
            self.run_to_the_end(Batch.of(half), threads, report)
        return None

    def _explained(self, error: Exception) -> ServiceError:
        if isinstance(error, InputError):
            return InvalidRequest(f"model {self.name!r}: {error}")
        if isinstance(error, RunCancelled):
            limit = self.config.run_timeout
            return DeadlineExceeded(f"model {self.name!r} ran past its limit of {limit:g} s")
        _log.error("%s failed", self.name, exc_info=error)
        cause = error if isinstance(error, EngineError) else "see the server's log"
        return ServiceError(f"model {self.name!r} failed: {cause}")
