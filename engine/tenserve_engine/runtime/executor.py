"""Runs steps. It knows no operator; it only loops, and tells a run's observer what happens."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from tenserve_engine.errors import EngineError, InputError, OperatorError, RunCancelled
from tenserve_engine.ops.budget import reserve
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.program import Program, Step

# Once one output takes this share of the limit, all live values are added up after each step.
_LARGE_SHARE = 32

Settle = Callable[[], None] | None
"""Finishes the kernels that are queued, in a run that has any."""


class Observer(Protocol):
    def __call__(self, step: Step, operands: Sequence[Any], frame: list[Any], depth: int) -> None:
        """Called when a step has stored its outputs. `depth` counts the subgraphs around it."""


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
        self._limit, self._observers = options.memory_limit, observers
        self._depth, self._watchful = 0, False

    def check(self) -> None:
        if self._cancelled is not None and self._cancelled():
            raise RunCancelled("the run was cancelled")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise RunCancelled(f"the run was cancelled at its time limit of {self._timeout:g} s")

    def has_room_for(self, size: int) -> bool:
        return self._limit is None or (size < self._limit and not self._watchful)

    def perform(self, program: Program, frame: list[Any]) -> None:
        """Run all that follows the prologue. Kernels may still be queued afterwards."""
        for steps, replay in program.stretches:
            if not (replay and self._replays and replay(frame, self)):
                self.execute(steps, frame)

    def execute(self, steps: Sequence[Step], frame: list[Any]) -> None:
        check = None if self._cancelled is None and self._deadline is None else self.check
        limit, observers, ndarray = self._limit, self._observers, np.ndarray
        settle = self.settle
        for step in steps:
            function, fetch, target, others, spent, predict, reads_data, node, _ = step
            if check:
                check()
            if settle and reads_data:
                settle()
            operands = fetch(frame)
            try:
                if predict and limit is not None:
                    reserve(size := predict(operands))
                    self._watchful |= size * _LARGE_SHARE > limit
                result = function(*operands)
                if type(result) is ndarray and not others:
                    frame[target] = result
                else:
                    _store(result, (target, *others), frame)
                if self._watchful:
                    reserve(_bytes_held(frame))
            except EngineError:
                raise
            except (ValueError, IndexError, OverflowError, MemoryError) as error:
                raise InputError(f"{node}: {error or 'out of memory'}") from error
            except Exception as error:
                raise EngineError(f"{node} failed: {type(error).__name__}: {error}") from error
            for observer in observers:
                if settle:
                    settle()
                observer(step, operands, frame, self._depth)
            # Whatever still refers to a buffer keeps it from being reused.
            operands = result = None  # type: ignore[assignment]
            for slot in spent:
                frame[slot] = None

    def call(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        self.check()
        frame = program.frame.copy()
        frame[: len(inputs)] = inputs
        self._depth += 1
        self.perform(program, frame)
        self._depth -= 1
        return [frame[slot] for slot in program.outputs]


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


def _bytes_held(frame: list[Any]) -> int:
    """Each buffer counts once. Inputs and weights, which are read-only, are not the run's."""
    arrays = (x for value in frame for x in (value if isinstance(value, list) else [value]))
    buffers: dict[int, int] = {}
    for x in arrays:
        if isinstance(x, np.ndarray) and x.flags.writeable:
            key = id(x if x.base is None else x.base)
            buffers[key] = max(buffers.get(key, 0), x.nbytes)
    return sum(buffers.values())
