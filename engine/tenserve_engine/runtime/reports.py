"""Observers that fill a run's reports. A run that asks for none has none."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenserve_engine.ir import Array, Node
from tenserve_engine.ir.dtypes import is_float
from tenserve_engine.runtime.options import NanOrigin, NodeTime
from tenserve_engine.runtime.program import Step


class Profiler:
    """A control-flow node's time includes that of its subgraphs."""

    def __init__(self, node_id: Callable[[Node], int]) -> None:
        self._node_id = node_id
        self._marks: list[tuple[Node, float]] = []
        self._started = time.perf_counter()

    def __call__(self, step: Step, operands: Sequence[Any], frame: list[Any], nested: bool) -> None:
        if not nested:
            self._marks.append((step.node, time.perf_counter()))

    def report(self) -> tuple[NodeTime, ...]:
        starts = [self._started, *(end for _, end in self._marks)]
        return tuple(
            NodeTime(
                node.origins[0].name or node.origins[0].outputs[0].name,
                node.op_type if len(node.origins) > 1 else node.origins[0].op_type,
                end - start,
                tuple(map(self._node_id, node.origins)),
            )
            for (node, end), start in zip(self._marks, starts, strict=False)
        )


class NanTracer:
    """An infinity that a node only passes on, as from an attention mask, is not its doing."""

    def __init__(self, node_id: Callable[[Node], int]) -> None:
        self._node_id = node_id
        self.origin: NanOrigin | None = None

    def __call__(self, step: Step, operands: Sequence[Any], frame: list[Any], nested: bool) -> None:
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
