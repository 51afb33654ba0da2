"""Decides whose fault a failed step is: the caller's, the host's or the engine's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tenserve_engine.analysis.shapes import is_refused
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.errors import (
    EngineError,
    InputError,
    MemoryLimitExceeded,
    OperatorError,
    OutOfMemory,
    OverBudget,
)
from tenserve_engine.ir import Value
from tenserve_engine.ir.dtypes import is_float
from tenserve_engine.ops import Registry
from tenserve_engine.ops.flow.operands import describe
from tenserve_engine.runtime.steps import Step

_log = logging.getLogger(__name__)


class StepFailure(EngineError):
    """Carries an exception out of the executor. `error_for` makes it a public error."""

    def __init__(
        self, step: Step, operands: Sequence[Any], cause: Exception, in_kernel: bool
    ) -> None:
        super().__init__(f"{step.node}: {cause}")
        self.step, self.operands, self.cause = step, operands, cause
        self.in_kernel = in_kernel
        """The exception is from a kernel's own code, not from the operator's numpy function."""
        self.outermost = step
        """The step of the main graph that was running: `step`, or one whose subgraph holds it."""


def raise_failure(
    step: Step, operands: Sequence[Any], error: Exception, launcher: Launcher | None
) -> NoReturn:
    """Pass on an exception that a step raised, as a `StepFailure` unless it is public already."""
    try:
        if isinstance(error, StepFailure):
            error.outermost = step
        if isinstance(error, EngineError):
            raise error
        in_kernel = bool(step.kernel and launcher and not launcher.fallback_reason)
        raise StepFailure(step, operands, error, in_kernel) from None
    finally:
        del error  # Its traceback holds this frame, and the cycle would hold the whole model.


def error_for(failure: StepFailure, operators: Registry) -> EngineError:
    node, cause = failure.step.node, failure.cause
    if isinstance(cause, OverBudget):
        return MemoryLimitExceeded(f"{node}: {cause}")
    if isinstance(cause, OperatorError):
        return InputError(f"{node}: {cause}")
    if isinstance(cause, MemoryError):
        return OutOfMemory(f"{node}: {str(cause) or 'out of memory'}")
    if not _is_the_inputs_fault(failure, operators):
        return EngineError(f"{node} failed: {type(cause).__name__}: {cause}")
    _log.debug("%s refused its inputs", node, exc_info=cause)
    given = ", ".join(describe(x) for x in failure.operands if x is not None)
    return InputError(f"{node}: it cannot take {given}: {cause}")


def _is_the_inputs_fault(failure: StepFailure, operators: Registry) -> bool:
    """Judges an exception that no operator raised on purpose.

    A kernel hands numpy what it does not cover, so one in a kernel is the engine's fault. So is
    one in an operator, unless its shape rule refuses these operands too. The exception is a
    `ValueError`, by which numpy refuses arguments: the inputs are also blamed for it if no rule
    can judge them, or if they hold indices, sizes or text, whose values no rule checks.
    """
    step, cause = failure.step, failure.cause
    if failure.in_kernel:
        return False
    can_judge = operators[step.node].shape is not None and not (step.bodies or step.kernel)
    if isinstance(cause, ValueError) and not (can_judge and _are_floats(failure.operands)):
        return True
    if not (can_judge and isinstance(cause, ValueError | IndexError | ArithmeticError)):
        return False
    inputs = [Value.of(x) if isinstance(x, np.ndarray) else None for x in failure.operands]
    node = replace(step.node, inputs=inputs, outputs=[Value() for _ in step.node.outputs])
    try:
        return is_refused(node, operators)
    finally:
        node.inputs = []  # The node is in a cycle, and must not keep the operands alive.


def _are_floats(operands: Sequence[Any]) -> bool:
    return all(x is None or (isinstance(x, np.ndarray) and is_float(x.dtype)) for x in operands)
