"""Predicts a run's memory, so that one that would exceed its limit is refused before it starts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import MAX_TRACKED_ELEMENTS, output_types, site_of
from tenserve_engine.ir import Array, Dim, Node, TensorType, Value, ValueType, dims
from tenserve_engine.ops import Registry

_NEGLIGIBLE_BYTES = 2**16


@lru_cache(maxsize=256)
def _bytes_of(value_type: ValueType | None) -> Dim | None:
    if not isinstance(value_type, TensorType) or value_type.shape is None:
        return None
    return dims.product([*value_type.shape, value_type.dtype.itemsize if value_type.dtype else 8])


class Footprint:
    """The peak of the values whose sizes follow from the shapes of the inputs."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._sources = [
            (symbol, position, axis)
            for position, value in enumerate(inputs)
            for axis, dim in enumerate(value.shape or ())
            if (symbol := dims.as_symbol(dim))
        ]
        self._symbols = frozenset(symbol for symbol, _, _ in self._sources)
        self._outputs = [size for size in map(self._foreseen_bytes, outputs) if size is not None]
        self._sizes: dict[Dim, int] = {0: 0}
        self._events: list[int] = [0]
        self._signs: list[int] = [0]
        self._nodes: list[Node | None] = [None]

    def covers(self, value: Value) -> bool:
        return self._foreseen_bytes(value) is not None

    def _foreseen_bytes(self, value: Value) -> Dim | None:
        size = _bytes_of(value.type)
        return size if size is not None and dims.symbols_of(size) <= self._symbols else None

    def record(self, node: Node, made: Sequence[Value], freed: Sequence[Value]) -> None:
        for values, sign in (made, 1), (freed, -1):
            for size in map(self._foreseen_bytes, values):
                if size is None:
                    continue
                self._events.append(self._sizes.setdefault(size, len(self._sizes)))
                self._signs.append(sign)
                self._nodes.append(node)

    def peak(self, inputs: Sequence[Any]) -> tuple[int, Node | None]:
        """The bytes, and the node at which they are held. Views count as if they were copies."""
        given = self._given(inputs)
        sizes = np.array([_evaluated(size, given) for size in self._sizes])
        held = np.cumsum(sizes[self._events] * self._signs)
        return int(held.max()), self._nodes[held.argmax()]

    def output_bytes(self, inputs: Sequence[Any]) -> int:
        """The bytes in the outputs whose sizes follow from the shapes of the inputs."""
        given = self._given(inputs)
        return int(sum(_evaluated(size, given) for size in self._outputs))

    def _given(self, inputs: Sequence[Any]) -> dict[dims.Symbol, int]:
        return {symbol: inputs[position].shape[axis] for symbol, position, axis in self._sources}


def _evaluated(size: Dim, given: dict[dims.Symbol, int]) -> float:
    try:
        return float(min(max(0, dims.evaluate(size, given)), 2**100))
    except (ArithmeticError, ValueError):
        return 0.0  # The node will refuse these shapes itself, and say why.


def may_grow(node: Node) -> bool:
    """Whether the node's outputs can be large when its inputs are not."""
    inputs = {_bytes_of(value.type) for value in node.operands} - {None}
    sizes = (_bytes_of(value.type) for value in node.outputs)
    return not all(s in inputs or (isinstance(s, int) and s < _NEGLIGIBLE_BYTES) for s in sizes)


def predictor(label: Node, operators: Registry) -> Callable[[Sequence[Any]], int]:
    """Applies an operator's shape rule to real operands, remembering the last answer."""
    last: tuple[object, int] = None, 0

    def predict(operands: Sequence[Any]) -> int:
        nonlocal last
        arrays = [x if isinstance(x, np.ndarray) else None for x in operands]
        key = [x is not None and (x.dtype, x.shape, _possible_sizes(x)) for x in arrays]
        known, size = last
        if key != known:
            inputs = [None if x is None else Value.of(x) for x in arrays]
            node = replace(label, inputs=inputs, outputs=[Value() for _ in label.outputs])
            sizes = map(_bytes_of, output_types(operators[node], site_of(node, operators)))
            size = sum(each for each in sizes if isinstance(each, int))
            node.inputs = []  # The node is in a cycle, and must not keep the operands alive.
            last = key, size
        return size

    return predict


def _possible_sizes(x: Array) -> bytes:
    """The contents of an operand that may say how large a result is, as a shape or a count does."""
    return x.tobytes() if x.ndim <= 1 and x.size <= MAX_TRACKED_ELEMENTS else b""
