"""Types that hold for each of several values: both branches, every iteration, every element.

In the element type of a sequence, an opaque dimension may differ from element to element.
"""

from collections.abc import Callable, Sequence

from tenserve_engine.ir import (
    Dim,
    Graph,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
    dims,
)
from tenserve_engine.ops.site import Site

Types = Sequence[ValueType | None]

_VARIES = -1
# A body is analysed up to this often, and loops in loops multiply that, so only the innermost
# levels try to keep the types that they carry.
_MAX_PASSES = 4
_MAX_REFINED_LEVELS = 3


def either(first: ValueType | None, *others: ValueType | None) -> ValueType | None:
    """The type of a value that has one of these types."""
    for other in others:
        first = _join(first, other)
    return _with_new_symbols(first)


def element_of(sequence: ValueType | None) -> ValueType | None:
    """The type of one element, with symbols of its own for whatever may differ between them."""
    element = sequence.element if isinstance(sequence, SequenceType) else None
    return _map_dims(element, lambda dim: dim if dims.is_determined(dim) else dims.unknown())


def infer_iterations(
    site: Site, body: Graph, before: Types, carried: Types, after: Types, *, first_output: int
) -> tuple[Types, Types]:
    """Leave types on a loop's body that hold in every iteration.

    The body takes `before`, `carried` and `after`, and gives the next carried values from
    `first_output` on. Returns the carried values' final types and those of the later outputs.
    """

    def infer(state: Types) -> tuple[Types, Types]:
        inputs = [*before, *map(_with_new_symbols, state), *after]
        outputs = site.infer(body, inputs)[first_output:]
        return outputs[: len(state)], outputs[len(state) :]

    state = list(carried)
    for _ in range(_MAX_PASSES if _loop_levels(body) < _MAX_REFINED_LEVELS else 0):
        results, rest = infer(state)
        widened = list(map(_join, state, results))
        if widened == state:
            return list(map(_with_new_symbols, state)), rest
        state = widened
    results, rest = infer([None] * len(carried))
    return list(map(either, carried, results)), rest


def _loop_levels(graph: Graph) -> int:
    levels = (
        _loop_levels(subgraph) + (node.op_type in ("Loop", "Scan"))
        for node in graph.nodes
        for subgraph in node.subgraphs.values()
    )
    return max(levels, default=0)


def _join(a: ValueType | None, b: ValueType | None) -> ValueType | None:
    match a, b:
        case TensorType(dtype, shape), TensorType(other_dtype, other_shape):
            if dtype is None or other_dtype is None or dtype != other_dtype:
                dtype = None
            if shape is None or other_shape is None or len(shape) != len(other_shape):
                return TensorType(dtype)
            pairs = zip(shape, other_shape, strict=True)
            return TensorType(dtype, tuple(x if x == y else _VARIES for x, y in pairs))
        case SequenceType(element), SequenceType(other):
            return SequenceType(_join(element, other))
        case (OptionalType(), _) | (_, OptionalType()):
            return OptionalType(_join(unwrapped(a), unwrapped(b)))
    return a if a == b else None


def unwrapped(value_type: ValueType | None) -> ValueType | None:
    """The type of an optional's element; any other type stands for itself."""
    return value_type.element if isinstance(value_type, OptionalType) else value_type


def _with_new_symbols(value_type: ValueType | None) -> ValueType | None:
    return _map_dims(value_type, lambda dim: dims.unknown() if dim == _VARIES else dim)


def _map_dims(value_type: ValueType | None, change: Callable[[Dim], Dim]) -> ValueType | None:
    if isinstance(value_type, SequenceType | OptionalType):
        return type(value_type)(_map_dims(value_type.element, change))
    if isinstance(value_type, TensorType) and value_type.shape is not None:
        return TensorType(value_type.dtype, tuple(map(change, value_type.shape)))
    return value_type
