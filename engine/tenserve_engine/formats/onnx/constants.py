"""Turns Constant nodes into weights."""

import numpy as np

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import GraphDraft, Key, NodeDraft
from tenserve_engine.ir import Array

# For each attribute that spells a tensor out: the type of its items, their dtype, and its rank.
_LITERALS: dict[str, tuple[type, type, int]] = {
    "value_float": (float, np.float32, 0),
    "value_floats": (float, np.float32, 1),
    "value_int": (int, np.int64, 0),
    "value_ints": (int, np.int64, 1),
    "value_string": (str, object, 0),
    "value_strings": (str, object, 1),
}


def lift_constants(graph: GraphDraft, seen: set[GraphDraft]) -> None:
    """`seen` holds the graphs done so far: a function may use one in many places."""
    if graph in seen:
        return
    seen.add(graph)
    nodes, weights = [], dict(graph.constants)
    for node in graph.nodes:
        if (node.domain, node.op_type) == ("", "Constant"):
            array = _value(node)
            add_weight(weights, node.outputs[0], array)
            continue
        nodes.append(node)
        for attribute in node.attributes.values():
            if isinstance(attribute, GraphDraft):
                lift_constants(attribute, seen)
    graph.nodes, graph.constants = nodes, list(weights.items())
    graph.inputs = [name for name in graph.inputs if name not in weights]


def add_weight(weights: dict[Key, Array], name: Key, array: Array) -> None:
    """Exporters, quantizers and graph editors sometimes write one weight twice."""
    if name in weights and _contents(weights[name]) != _contents(array):
        raise LoadError(f"two different weights are named {str(name)!r}")
    weights[name] = array


def _contents(array: Array) -> tuple[object, ...]:
    return array.dtype, array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def _value(node: NodeDraft) -> Array:
    if any(node.inputs) or len(node.outputs) != 1 or node.outputs[0] is None:
        raise LoadError(f"{node} must have no inputs and one output")
    if len(node.attributes) != 1:
        raise LoadError(
            f"{node} must have one value, but has the attributes {list(node.attributes)}"
        )
    [(name, value)] = node.attributes.items()
    if name in ("value", "sparse_value"):
        if isinstance(value, np.ndarray):
            return value
    elif name in _LITERALS:
        kind, dtype, rank = _LITERALS[name]
        items = value if isinstance(value, tuple) else (value,)
        if isinstance(value, tuple) == rank and all(isinstance(item, kind) for item in items):
            return np.array(value, dtype)
    else:
        raise LoadError(f"{node} has the unknown attribute {name!r}")
    raise LoadError(f"{node} has a value of the wrong type in its attribute {name!r}")
