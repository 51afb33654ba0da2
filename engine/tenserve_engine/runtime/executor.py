"""Runs steps. It knows no operator: it only loops, and holds the run to its limits."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy import ndarray

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.errors import OperatorError, RunCancelled
from tenserve_engine.ops.budget import interrupt, memory_limit
from tenserve_engine.runtime.failures import raise_failure
from tenserve_engine.runtime.meter import Meter
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.reports import Reports
from tenserve_engine.runtime.steps import Block, Replay, Step, as_outputs
from tenserve_engine.runtime.unrolling import unroll

_RUNS_BEFORE_UNROLLING = 2


class Run:
    """The state of one run, which its subgraphs share.

    It tells operators its limits through context variables, so make it in a context of its own.
    """

    __slots__ = ("_frames", "_replays", "_reports", "check", "launcher", "meter")

    def __init__(
        self,
        options: RunOptions,
        reports: Reports | None,
        launcher: Launcher | None,
        *,
        replays: bool = True,
    ) -> None:
        self.launcher = launcher
        """What kernels queue their work on, in a run that has any."""
        self.check: Callable[[], None] | None = None
        """Raises `RunCancelled` when the run must stop; None if nothing can stop it."""
        self.meter: Meter | None = None
        self._reports = reports
        self._replays = replays and reports is None
        self._frames: list[list[Any]] = []
        """The frames of the main graph and of each subgraph in progress."""
        if options.cancelled is not None or options.timeout is not None:
            self.check = interruption(options.cancelled, options.timeout)
            interrupt.set(self.check)
        if options.memory_limit is not None:
            self.meter = Meter(options.memory_limit)
            memory_limit.set(options.memory_limit)

    def perform(self, block: Block, frame: list[Any]) -> Sequence[Any]:
        """Run all but the prologue, and return the outputs. Kernels may still be queued."""
        meter = self.meter
        if self._replays and not (meter and (block.has_guards or meter.watching)):
            if block.unrolled is None:
                block.runs += 1
                if block.runs == _RUNS_BEFORE_UNROLLING:
                    block.unrolled = unroll(block)
            if block.unrolled:
                return block.unrolled(self, frame)
        self._frames.append(frame)
        for steps, replay in block.segments:
            if not (replay and self._replays and self._replay(replay, frame)):
                self.execute(steps, frame)
        self._frames.pop()
        return [frame[slot] for slot in block.outputs]

    def execute(self, steps: Sequence[Step], frame: list[Any]) -> None:
        check, meter, reports, launcher = self.check, self.meter, self._reports, self.launcher
        for step in steps:
            if check:
                check()
            if launcher and step.reads_data:
                launcher.sync()
            operands = step.fetch(frame)
            try:
                if meter and step.predict:
                    meter.expect(step.predict(operands))
                function, targets = step.function, step.targets
                if step.kernel:
                    result = function(launcher, *operands)
                elif step.bodies:
                    result = function(self, *operands)
                else:
                    result = function(*operands)
                if type(result) is ndarray and len(targets) == 1:
                    frame[targets[0]] = result
                else:
                    for slot, value in zip(targets, as_outputs(result, len(targets)), strict=True):
                        frame[slot] = value
                if meter and meter.watching:
                    meter.count([frame[slot] for slot in targets], [*self._frames, frame])
            except Exception as error:
                raise_failure(step, operands, error, launcher)
            if reports:
                self._report(reports, step, operands, frame)
            # Whatever still refers to a buffer keeps it from being reused.
            del operands, result
            for slot in step.spent:
                frame[slot] = None

    def call(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        """Run a subgraph, and return its outputs."""
        if self.check:
            self.check()
        frame = block.frame.copy()
        frame[: len(inputs)] = inputs
        return list(self.perform(block, frame))

    def _replay(self, replay: Replay, frame: list[Any]) -> bool:
        outputs = replay.play(self, [frame[slot] for slot in replay.inputs])
        if outputs is None:
            return False
        for slot, output in zip(replay.outputs, outputs, strict=True):
            frame[slot] = output
        for slot in replay.spent:
            frame[slot] = None
        return True

    def _report(
        self, reports: Reports, step: Step, operands: Sequence[Any], frame: list[Any]
    ) -> None:
        if launcher := self.launcher:
            launcher.sync()
            reason, launcher.fallback_reason = launcher.fallback_reason, None
            if reason:
                step = replace(step, kernel=None, no_kernel_reason=reason)
        reports.observe(step, operands, frame, nested=len(self._frames) > 1)


class Body:
    """A subgraph, with the outer values that it reads."""

    def __init__(self, run: Run, block: Block, captured: Sequence[Any], syncs: bool) -> None:
        self.input_types, self.output_types = block.input_types, block.output_types
        self._run, self._block, self._captured, self._syncs = run, block, captured, syncs

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.input_types):
            raise OperatorError(
                f"its subgraph takes {len(self.input_types)} inputs, not {len(inputs)}"
            )
        run = self._run
        outputs = run.call(self._block, (*inputs, *self._captured))
        if self._syncs and run.launcher:
            run.launcher.sync()
        return outputs


def with_bodies(
    bind: Callable[[dict[str, Any]], Callable[..., Any]],
    blocks: dict[str, Block],
    input_count: int,
    *,
    syncs: bool,
) -> Callable[..., Any]:
    """A control-flow node as a function of the run, the node's inputs and its captures.

    With `syncs`, a subgraph's kernels finish before the operator sees its results.
    """

    def function(run: Run, *operands: Any) -> Any:
        captured = operands[input_count:]
        bodies = {name: Body(run, block, captured, syncs) for name, block in blocks.items()}
        return bind(bodies)(*operands[:input_count])

    return function


def interruption(cancelled: Callable[[], bool] | None, timeout: float | None) -> Callable[[], None]:
    """A function that raises `RunCancelled` once the run must stop. Its time starts now."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    def check() -> None:
        if cancelled is not None and cancelled():
            raise RunCancelled("the run was cancelled")
        if time.monotonic() > deadline:
            raise RunCancelled(f"the run was cancelled at its time limit of {timeout:g} s")

    return check
