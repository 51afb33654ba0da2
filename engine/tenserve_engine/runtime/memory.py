"""Predicts a run's memory, so that one that would exceed its limit is refused before it starts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import MAX_TRACKED_ELEMENTS, infer_node
from tenserve_engine.ir import Dim, Node, Value, dims
from tenserve_engine.ops import Registry

_NEGLIGIBLE_BYTES = 2**16


def bytes_of(value: Value) -> Dim | None:
    if value.shape is None:
        return None
    return dims.product(value.shape) * (value.dtype.itemsize if value.dtype else 8)


class Footprint:
    """The peak of the values whose sizes follow from the shapes of the inputs."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._sources = [
            (symbol, position, axis)
            for position, value in enumerate(inputs)
            for axis, dim in enumerate(value.shape or ())
            if (symbol := dims.as_symbol(dim))
        ]
        self._symbols = frozenset(symbol for symbol, _, _ in self._sources)
        self._sizes: dict[Dim, int] = {0: 0}
        self._events: list[int] = [0]
        self._signs: list[int] = [0]
        self._nodes: list[Node | None] = [None]

    def covers(self, value: Value) -> bool:
        size = bytes_of(value)
        return size is not None and dims.symbols_of(size) <= self._symbols

    def record(self, node: Node, made: Sequence[Value], freed: Sequence[Value]) -> None:
        for values, sign in (made, 1), (freed, -1):
            for size in (bytes_of(value) for value in values if self.covers(value)):
                assert size is not None
                self._events.append(self._sizes.setdefault(size, len(self._sizes)))
                self._signs.append(sign)
                self._nodes.append(node)

    def peak(self, inputs: Sequence[Any]) -> tuple[int, Node | None]:
        """The bytes, and the node at which they are held. Views count as if they were copies."""
        given = {symbol: inputs[position].shape[axis] for symbol, position, axis in self._sources}
        sizes = np.array([_evaluated(size, given) for size in self._sizes])
        held = np.cumsum(sizes[self._events] * self._signs)
        return int(held.max()), self._nodes[held.argmax()]


def _evaluated(size: Dim, given: dict[dims.Symbol, int]) -> float:
    try:
        return float(min(max(0, dims.evaluate(size, given)), 2**100))
    except (ArithmeticError, ValueError):
        return 0.0  # The node will refuse these shapes itself, and say why.


def may_grow(node: Node) -> bool:
    """Whether the node's outputs can be large when its inputs are not."""
    inputs = {bytes_of(value) for value in node.operands} - {None}
    sizes = map(bytes_of, node.outputs)
    return not all(s in inputs or (isinstance(s, int) and s < _NEGLIGIBLE_BYTES) for s in sizes)


def predictor(label: Node, operators: Registry) -> Callable[[Sequence[Any]], int]:
    """Applies an operator's shape rule to real operands, remembering the last answer."""
    last: tuple[object, int] = None, 0

    def predict(operands: Sequence[Any]) -> int:
        nonlocal last
        arrays = [x if isinstance(x, np.ndarray) else None for x in operands]
        key = [
            x is not None and (x.shape, x.size <= MAX_TRACKED_ELEMENTS and x.tobytes())
            for x in arrays
        ]
        known, size = last
        if key != known:
            inputs = [None if x is None else Value.of(x) for x in arrays]
            node = replace(label, inputs=inputs, outputs=[Value() for _ in label.outputs])
            infer_node(node, operators)
            size = sum(s for s in map(bytes_of, node.outputs) if isinstance(s, int))
            node.inputs = []
            last = key, size
        return size

    return predict
