"""Runs steps. It knows no operator: it only loops, and holds the run to its limits."""

import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.errors import EngineError, OperatorError, RunCancelled
from tenserve_engine.ops.budget import interrupt, memory_limit
from tenserve_engine.runtime.failures import StepFailure
from tenserve_engine.runtime.meter import Meter
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.reports import Reports
from tenserve_engine.runtime.steps import Block, Step


class Run:
    """The state of one run, which its subgraphs share.

    Making one makes it the current run, so make it in a context of its own.
    """

    __slots__ = ("_frames", "_meter", "_replays", "_reports", "check", "launcher")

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
        self.check = _interruption(options.cancelled, options.timeout)
        """Raises `RunCancelled` when the run must stop; None if nothing can stop it."""
        self._meter = None if options.memory_limit is None else Meter(options.memory_limit)
        self._reports = reports
        self._replays = replays and reports is None
        self._frames: list[list[Any]] = []
        """The frames of the main graph and of each subgraph in progress."""
        current_run.set(self)
        memory_limit.set(options.memory_limit)
        interrupt.set(self.check)

    def admits(self, size: int) -> bool:
        """Whether the memory limit surely leaves room for this many more bytes."""
        return self._meter is None or self._meter.admits(size)

    def perform(self, block: Block, frame: list[Any]) -> None:
        """Run all that follows the prologue. Kernels may still be queued afterwards."""
        self._frames.append(frame)
        for steps, replay in block.segments:
            if not (replay and self._replays and replay(frame, self)):
                self.execute(steps, frame)
        self._frames.pop()

    def execute(self, steps: Sequence[Step], frame: list[Any]) -> None:
        check, meter, reports, launcher = self.check, self._meter, self._reports, self.launcher
        for step in steps:
            if check:
                check()
            if launcher and step.reads_data:
                launcher.sync()
            operands = step.fetch(frame)
            try:
                if meter and step.predict:
                    meter.expect(step.predict(operands))
                function = step.function
                result = function(launcher, *operands) if step.kernel else function(*operands)
                if type(result) is np.ndarray and not step.other_targets:
                    frame[step.target] = result
                else:
                    _store(result, step.targets, frame)
                if meter and meter.watching:
                    meter.count([frame[slot] for slot in step.targets], [*self._frames, frame])
            except StepFailure as failure:
                failure.outermost = step
                raise
            except EngineError:
                raise
            except Exception as error:
                in_kernel = bool(step.kernel and launcher and not launcher.fallback_reason)
                raise StepFailure(step, operands, error, in_kernel) from None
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
        self.perform(block, frame)
        return [frame[slot] for slot in block.outputs]

    def _report(
        self, reports: Reports, step: Step, operands: Sequence[Any], frame: list[Any]
    ) -> None:
        if launcher := self.launcher:
            launcher.sync()
            reason, launcher.fallback_reason = launcher.fallback_reason, None
            if reason:
                step = replace(step, kernel=None, no_kernel_reason=reason)
        reports.observe(step, operands, frame, nested=len(self._frames) > 1)


current_run: ContextVar[Run] = ContextVar("current_run")


class Body:
    """A subgraph, with the outer values that it reads."""

    def __init__(self, block: Block, captured: Sequence[Any], syncs: bool) -> None:
        self.input_types, self.output_types = block.input_types, block.output_types
        self._block, self._captured, self._syncs = block, captured, syncs

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.input_types):
            raise OperatorError(
                f"its subgraph takes {len(self.input_types)} inputs, not {len(inputs)}"
            )
        run = current_run.get()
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
    """The function of a control-flow node's inputs followed by its captures.

    With `syncs`, a subgraph's kernels finish before the operator sees its results.
    """

    def function(*operands: Any) -> Any:
        captured = operands[input_count:]
        bodies = {name: Body(block, captured, syncs) for name, block in blocks.items()}
        return bind(bodies)(*operands[:input_count])

    return function


def _interruption(
    cancelled: Callable[[], bool] | None, timeout: float | None
) -> Callable[[], None] | None:
    if cancelled is None and timeout is None:
        return None
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    def check() -> None:
        if cancelled is not None and cancelled():
            raise RunCancelled("the run was cancelled")
        if time.monotonic() > deadline:
            raise RunCancelled(f"the run was cancelled at its time limit of {timeout:g} s")

    return check


def _store(result: Any, slots: tuple[int, ...], frame: list[Any]) -> None:
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(slots):
        raise OperatorError(f"the node has {len(slots)} outputs, but it gave {len(results)}")
    for slot, value in zip(slots, results, strict=False):
        frame[slot] = np.asarray(value) if isinstance(value, np.generic) else value
