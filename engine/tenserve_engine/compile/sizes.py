"""The bytes that steps will allocate: as formulas of the inputs' shapes, or from real operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import MAX_TRACKED_ELEMENTS, output_types, site_of
from tenserve_engine.ir import Array, Dim, Graph, Node, TensorType, Value, ValueType, dims
from tenserve_engine.ops import Registry

_NEGLIGIBLE_BYTES = 2**16
# A packed pass runs some nodes once for each request, and so meets many lengths.
_MOST_PREDICTIONS = 256


@lru_cache(maxsize=256)
def _bytes_of(value_type: ValueType | None) -> Dim | None:
    if not isinstance(value_type, TensorType) or value_type.shape is None:
        return None
    return dims.product([*value_type.shape, value_type.dtype.itemsize if value_type.dtype else 8])


def known_sizes(graph: Graph) -> dict[Value, Dim]:
    """The bytes in each output and computed value whose size follows from the inputs' shapes."""
    symbols = {dims.as_symbol(dim) for value in graph.inputs for dim in value.shape or ()}
    values = [*graph.outputs, *(value for node in graph.nodes for value in node.outputs)]
    sizes = ((value, _bytes_of(value.type)) for value in values)
    return {v: size for v, size in sizes if size is not None and dims.symbols_of(size) <= symbols}


def may_grow(node: Node) -> bool:
    """Whether the node's outputs can be large when its inputs are not."""
    inputs = {_bytes_of(value.type) for value in node.operands} - {None}
    sizes = (_bytes_of(value.type) for value in node.outputs)
    return not all(s in inputs or (isinstance(s, int) and s < _NEGLIGIBLE_BYTES) for s in sizes)


def predictor(label: Node, operators: Registry) -> Callable[[Sequence[Any]], int]:
    """Applies an operator's shape rule to real operands, remembering recent answers."""
    known: dict[tuple[object, ...], int] = {}

    def predict(operands: Sequence[Any]) -> int:
        arrays = [x if isinstance(x, np.ndarray) else None for x in operands]
        key = tuple([x is not None and (x.dtype, x.shape, _possible_sizes(x)) for x in arrays])
        size = known.get(key)
        if size is None:
            inputs = [None if x is None else Value.of(x) for x in arrays]
            node = replace(label, inputs=inputs, outputs=[Value() for _ in label.outputs])
            sizes = map(_bytes_of, output_types(operators[node], site_of(node, operators)))
            size = sum(each for each in sizes if isinstance(each, int))
            node.inputs = []  # The node is in a cycle, and must not keep the operands alive.
            if len(known) >= _MOST_PREDICTIONS:
                known.clear()
            known[key] = size
        return size

    return predict


def _possible_sizes(x: Array) -> bytes:
    """The contents of an operand that may say how large a result is, as a shape or a count does."""
    return x.tobytes() if x.ndim <= 1 and x.size <= MAX_TRACKED_ELEMENTS else b""
