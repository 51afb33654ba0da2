"""Observers that fill a run's reports. A run that asks for none has none."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenserve_engine.ir import Array, Node
from tenserve_engine.ir.dtypes import is_float
from tenserve_engine.ops.fused.packed import PACKING_OPERATORS
from tenserve_engine.runtime.options import NanOrigin, NodeTime, RunOptions, RunResult
from tenserve_engine.runtime.steps import Step


class Reports:
    """The observers that a run's options ask for."""

    def __init__(self, options: RunOptions, node_id: Callable[[Node], int]) -> None:
        self._tracer = NanTracer(node_id) if options.trace_nan else None
        self._profiler = Profiler(node_id) if options.profile else None

    def observe(self, step: Step, operands: Sequence[Any], frame: list[Any], nested: bool) -> None:
        """Called when a step has stored its outputs. A `nested` step is in a subgraph."""
        if self._tracer:
            self._tracer.observe(step, operands, frame)
        if self._profiler and not nested:
            self._profiler.observe(step)

    def fill(self, result: RunResult) -> None:
        if self._tracer:
            result.first_nan = self._tracer.origin
        if self._profiler:
            result.profile = self._profiler.report()


class Profiler:
    """Times the main graph's steps. A control-flow node's time includes that of its subgraphs."""

    def __init__(self, node_id: Callable[[Node], int]) -> None:
        self._node_id = node_id
        self._timed: list[tuple[Step, float]] = []
        self._last_end = time.perf_counter()

    def observe(self, step: Step) -> None:
        now = time.perf_counter()
        step, earlier = self._timed.pop() if step.finishes_kernel else (step, 0.0)
        self._timed.append((step, earlier + now - self._last_end))
        self._last_end = now

    def report(self) -> tuple[NodeTime, ...]:
        return tuple(self._entry(*timed) for timed in self._timed)

    def _entry(self, step: Step, seconds: float) -> NodeTime:
        origins = step.node.origins
        stands_for_itself = len(origins) > 1 or step.node.op_type in PACKING_OPERATORS
        return NodeTime(
            name=origins[0].name or origins[0].outputs[0].name,
            op_type=step.node.op_type if stands_for_itself else origins[0].op_type,
            seconds=seconds,
            node_ids=tuple(map(self._node_id, origins)),
            kernel=step.kernel,
            no_kernel_reason=step.no_kernel_reason,
        )


class NanTracer:
    """Finds the first node that makes a NaN or an infinity.

    An infinity that a node only passes on, as from an attention mask, is not its doing.
    """

    def __init__(self, node_id: Callable[[Node], int]) -> None:
        self._node_id = node_id
        self.origin: NanOrigin | None = None

    def observe(self, step: Step, operands: Sequence[Any], frame: list[Any]) -> None:
        source = step.node.origins[0]
        for value, slot in zip(step.node.outputs, step.targets, strict=True):
            if self.origin is None and (kind := _fault(frame[slot], operands)):
                node_id = self._node_id(source)
                self.origin = NanOrigin(source.name, source.op_type, node_id, value.name, kind)


def _fault(result: Any, operands: Sequence[Any]) -> str | None:
    suspects = [array for array in _float_arrays(result) if not np.isfinite(array).all()]
    if any(np.isnan(array).any() for array in suspects):
        return "nan"
    if suspects and not any(np.isinf(array).any() for array in _float_arrays(list(operands))):
        return "infinity"
    return None


def _float_arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _float_arrays(item)
    elif isinstance(value, float) or (isinstance(value, np.ndarray) and is_float(value.dtype)):
        yield np.asarray(value)
