"""Computes at load what depends on constants alone, within a budget of memory."""

import contextvars

import numpy as np

from tenserve_engine.ir import Array, Node, Value, dims
from tenserve_engine.ops import Operator
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.passes.rewriter import Editor, Replacement

# Dequantized weights are four times the size of their source. All else that grows shares a budget.
_FREE_GROWTH = 4
_LARGEST_NEW_CONSTANT = 4 * 2**20
_GROWTH_BUDGET = 128 * 2**20


class Folding:
    """A rule for every node. One instance holds the budget of a whole model."""

    def __init__(self) -> None:
        self._budget = _GROWTH_BUDGET
        self.keeps_quantized_weights = False
        """Whether to leave them as they are for now, since a product may take them in 8 bits."""

    def __call__(self, edit: Editor) -> Replacement:
        node, operator = edit.root, edit.operators[edit.root]
        if self.keeps_quantized_weights and _is_quantized_weight(node):
            return None
        known = [value.elements for value in node.outputs]
        if all(elements is not None and elements.dtype != object for elements in known):
            return [Value.of(elements) for elements in known if elements is not None]
        operands = node.operands
        sources = [value.constant for value in operands if value.constant is not None]
        if len(sources) < len(operands) or operator.random or node.subgraphs:
            return None
        limit = _FREE_GROWTH * _bytes_in(sources) + min(_LARGEST_NEW_CONSTANT, self._budget)
        if sum(map(_predicted_bytes, node.outputs)) > limit:
            return None
        results = _computed(node, operator, limit)
        if results is None or (growth := _growth(sources, results)) > self._budget:
            return None
        self._budget -= growth
        return [Value.of(result) for result in results]


def _is_quantized_weight(node: Node) -> bool:
    weight = node.operands[0].constant if node.op_type == "DequantizeLinear" else None
    return weight is not None and weight.ndim > 1


def _computed(node: Node, operator: Operator, limit: int) -> list[Array] | None:
    context = contextvars.copy_context()
    context.run(memory_limit.set, limit)
    try:
        answer = context.run(operator.bind(node), *(v and v.constant for v in node.inputs))
    except Exception:
        return None  # If the node ever runs, that is the time to report it.
    results = answer if isinstance(answer, tuple) else (answer,)
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    return [np.asarray(result) for result in results]


def _growth(sources: list[Array], results: list[Array]) -> int:
    """The bytes that a fold adds. Widening elements to 4 bytes is free, since it cannot recur."""
    no_more_elements = sources and sum(result.size for result in results) <= sources[0].size
    if no_more_elements and all(result.itemsize <= 4 for result in results):
        return 0
    return max(0, _bytes_in(results) - _bytes_in(sources))


def _bytes_in(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _predicted_bytes(value: Value) -> int:
    size = dims.product(value.shape or ())
    return size * (value.dtype.itemsize if value.dtype else 8) if isinstance(size, int) else 0
