"""The four types that the format stores, and whether narrowing to them keeps the answers."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tenserve_engine.formats.rten.schema import ELEMENT_TYPES
from tenserve_engine.formats.rten.writing.builder import Refusal
from tenserve_engine.ir import Array, DType, Graph, Node, SequenceType, TensorType, Value, dtypes
from tenserve_engine.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64

_STORED: dict[DType, DType] = {
    **{dtype: dtype for dtype in ELEMENT_TYPES},
    BOOL: INT32,
    INT64: INT32,
    FLOAT16: FLOAT32,
}
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

# The inputs at which a number too large for int32 only stands for "no limit".
_BOUNDS = {"Slice": (1, 2, 4), "Greater": (0, 1), "Less": (0, 1)}
_BOUNDS |= {"GreaterOrEqual": (0, 1), "LessOrEqual": (0, 1)}
_UPPER_BOUNDS = _BOUNDS | {"Clip": (2,), "Min": (0, 1), "Loop": (0,)}
_LOWER_BOUNDS = _BOUNDS | {"Clip": (1,), "Max": (0, 1)}
_CARRIERS = frozenset({"Concat", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Where"})
_CARRIERS_OF_FIRST = frozenset({"Gather", "Slice", "Transpose"})


def stored_dtype(dtype: DType, *, constant: bool = False) -> DType:
    """Arithmetic in int16 wraps where int32 does not, so only its constants can be widened."""
    if constant and dtype == INT16:
        return INT32
    if dtype not in _STORED:
        raise Refusal(f"the format has no {dtypes.name_of(dtype)} values")
    return _STORED[dtype]


def require_storable(value: Value) -> None:
    element = value.type.element if isinstance(value.type, SequenceType) else value.type
    if not isinstance(element, TensorType | None):
        raise Refusal("the format has only tensors and sequences of them")
    if element is not None and element.dtype is not None:
        stored_dtype(element.dtype, constant=value.constant is not None)


def clamped(array: Array) -> Array:
    """The array itself, unless it holds numbers that int32 cannot."""
    return np.asarray(np.clip(array, INT32_MIN, INT32_MAX)) if _excesses(array) else array


def overflows(graph: Graph) -> Iterator[str]:
    """The places where an int64 constant must be clamped, and that would change an answer."""
    uses: defaultdict[Value, list[tuple[Node | None, int]]] = defaultdict(list)
    literals: dict[Value, Array] = {}
    outputs = list(graph.outputs)
    for node in graph.all_nodes():
        outputs += [value for subgraph in node.subgraphs.values() for value in subgraph.outputs]
        for position, value in enumerate((*node.inputs, *node.captures)):
            if value is not None:
                uses[value].append((node, position))
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            literals[node.outputs[0]] = node.attributes["value"]
    for value in outputs:
        uses[value].append((None, 0))
    literals |= {value: value.constant for value in uses if value.constant is not None}
    for literal, array in literals.items():
        for number in _excesses(array):
            for user in _harmed(literal, _UPPER_BOUNDS if number > 0 else _LOWER_BOUNDS, uses):
                yield f"{user or 'an output'}: {literal.name!r} holds {number}, beyond int32"


def _excesses(array: Array) -> list[int]:
    extremes = (int(array.min()), int(array.max())) if array.dtype == INT64 and array.size else ()
    return [number for number in extremes if not INT32_MIN <= number <= INT32_MAX]


def _harmed(
    literal: Value,
    bounds: dict[str, tuple[int, ...]],
    uses: defaultdict[Value, list[tuple[Node | None, int]]],
) -> Iterator[Node | None]:
    reached, pending = {literal}, [literal]
    while pending:
        for node, position in uses[pending.pop()]:
            if node is None:
                yield None
            elif (
                node.op_type in _CARRIERS
                or (node.op_type in _CARRIERS_OF_FIRST and position == 0)
                or (node.op_type == "Cast" and node.outputs[0].dtype == INT64)
            ):
                pending += set(node.outputs) - reached
                reached.update(node.outputs)
            elif position not in bounds.get(node.op_type, ()):
                yield node
