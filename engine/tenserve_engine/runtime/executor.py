"""Runs steps. It knows no operator; it only loops, and tells a run's observer what happens."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from tenserve_engine.errors import (
    EngineError,
    InputError,
    MemoryLimitExceeded,
    OperatorError,
    OutOfMemory,
    OverBudget,
    RunCancelled,
)
from tenserve_engine.runtime.meter import Meter
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.program import Program, Step

Settle = Callable[[], None] | None
"""Finishes the kernels that are queued, in a run that has any."""


class Observer(Protocol):
    def __call__(self, step: Step, operands: Sequence[Any], frame: list[Any], nested: bool) -> None:
        """Called when a step has stored its outputs. A `nested` step is in a subgraph."""


class Run:
    """The state of one run, which its subgraphs share."""

    def __init__(
        self,
        options: RunOptions,
        observers: Sequence[Observer],
        settle: Settle,
        *,
        replays: bool = True,
    ) -> None:
        self.settle, self._replays = settle, replays and not observers
        self._cancelled, self._timeout = options.cancelled, options.timeout
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        self._meter = None if options.memory_limit is None else Meter(options.memory_limit)
        self._observers = observers
        self._frames: list[list[Any]] = []
        """Those of the main graph and of each subgraph in progress."""

    def check(self) -> None:
        if self._cancelled is not None and self._cancelled():
            raise RunCancelled("the run was cancelled")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise RunCancelled(f"the run was cancelled at its time limit of {self._timeout:g} s")

    def admits(self, size: int) -> bool:
        return self._meter is None or self._meter.admits(size)

    def perform(self, program: Program, frame: list[Any]) -> None:
        """Run all that follows the prologue. Kernels may still be queued afterwards."""
        self._frames.append(frame)
        for steps, replay in program.stretches:
            if not (replay and self._replays and replay(frame, self)):
                self.execute(steps, frame)
        self._frames.pop()

    def execute(self, steps: Sequence[Step], frame: list[Any]) -> None:
        check = None if self._cancelled is None and self._deadline is None else self.check
        meter, observers, settle = self._meter, self._observers, self.settle
        for step in steps:
            function, fetch, target, others, spent, predict, reads_data, node, _ = step
            if check:
                check()
            if settle and reads_data:
                settle()
            operands = fetch(frame)
            try:
                if predict and meter:
                    meter.expect(predict(operands))
                result = function(*operands)
                if type(result) is np.ndarray and not others:
                    frame[target] = result
                else:
                    _store(result, step.targets, frame)
                if meter and meter.watching:
                    meter.count([frame[slot] for slot in step.targets], [*self._frames, frame])
            except EngineError:
                raise
            except OverBudget as error:
                raise MemoryLimitExceeded(f"{node}: {error}") from error
            except MemoryError as error:
                raise OutOfMemory(f"{node}: {str(error) or 'out of memory'}") from error
            except (ValueError, IndexError, ArithmeticError) as error:
                raise InputError(f"{node}: {error}") from error
            except Exception as error:
                raise EngineError(f"{node} failed: {type(error).__name__}: {error}") from error
            if observers:
                self._report(step, operands, frame)
            # Whatever still refers to a buffer keeps it from being reused.
            del operands, result
            for slot in spent:
                frame[slot] = None

    def call(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        self.check()
        frame = program.frame_for(inputs)
        self.perform(program, frame)
        return [frame[slot] for slot in program.outputs]

    def _report(self, step: Step, operands: Sequence[Any], frame: list[Any]) -> None:
        if self.settle:
            self.settle()
        for observer in self._observers:
            observer(step, operands, frame, nested=len(self._frames) > 1)


current_run: ContextVar[Run] = ContextVar("current_run")


class Body:
    """A subgraph, with the outer values that it reads."""

    def __init__(self, program: Program, captured: Sequence[Any], settles: bool) -> None:
        self.input_types, self.output_types = program.input_types, program.output_types
        self._program, self._captured, self._settles = program, captured, settles

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.input_types):
            raise OperatorError(
                f"its subgraph takes {len(self.input_types)} inputs, not {len(inputs)}"
            )
        run = current_run.get()
        outputs = run.call(self._program, (*inputs, *self._captured))
        if self._settles and run.settle:
            run.settle()
        return outputs


def with_bodies(
    bind: Callable[[dict[str, Any]], Callable[..., Any]],
    programs: dict[str, Program],
    inputs: int,
    *,
    settles: bool,
) -> Callable[..., Any]:
    """The function of a control-flow node's inputs followed by its captures."""

    def function(*operands: Any) -> Any:
        bodies = {
            name: Body(program, operands[inputs:], settles) for name, program in programs.items()
        }
        return bind(bodies)(*operands[:inputs])

    return function


def _store(result: Any, slots: tuple[int, ...], frame: list[Any]) -> None:
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(slots):
        raise OperatorError(f"the node has {len(slots)} outputs, but it gave {len(results)}")
    for slot, value in zip(slots, results, strict=False):
        frame[slot] = np.asarray(value) if isinstance(value, np.generic) else value
