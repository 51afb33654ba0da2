"""Symbolic types, shapes and small integer contents, written onto a graph's values.

Only the types of the graph's inputs are believed. What a file declares of other values is often
wrong, so it is replaced.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tenserve_engine.ir import (
    MAX_RANK,
    Array,
    DType,
    Expr,
    Graph,
    Node,
    TensorType,
    Value,
    ValueType,
)
from tenserve_engine.ir import dims as symbolic
from tenserve_engine.ir.dtypes import BOOL, STRING, is_integer
from tenserve_engine.ops import Operator, Registry
from tenserve_engine.ops.registry import PartialShape
from tenserve_engine.ops.schemas import output_dtypes
from tenserve_engine.ops.site import Site, Unknown

MAX_TRACKED_ELEMENTS = 64

# A rule fails in these ways on operands that its operator would refuse. That is no error yet,
# since the node may be in a branch that never runs.
RULE_FAILURES = (Unknown, ArithmeticError, LookupError, TypeError, ValueError)

_Result = TypeVar("_Result")


def free_input_dimensions(graph: Graph) -> None:
    """Give every open dimension of the inputs its own symbol: equal names promise nothing."""
    for value in graph.inputs:
        if value.shape is not None:
            shape = (symbolic.symbol(str(d)) if isinstance(d, Expr) else d for d in value.shape)
            value.type = TensorType(value.dtype, tuple(shape))
        elif not isinstance(value.type, TensorType):
            value.type = _without_shapes(value.type)


def infer_shapes(graph: Graph, operators: Registry) -> None:
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            infer_node(node, operators)


def infer_node(node: Node, operators: Registry) -> None:
    site, operator = site_of(node, operators), operators[node]
    for value, value_type in zip(node.outputs, output_types(operator, site), strict=True):
        value.type, value.elements = value_type, None
    if all(map(_is_small, node.outputs)) and not operator.random and not node.subgraphs:
        for value, contents in zip(node.outputs, _contents(operator, site), strict=False):
            value.elements = _settled(contents, value)


def is_refused(node: Node, operators: Registry) -> bool:
    """Whether the operator's shape rule finds the node's inputs or attributes invalid."""
    rule = operators[node].shape
    try:
        if rule:
            rule(site_of(node, operators))
    except Unknown:
        return False
    except RULE_FAILURES:
        return True
    return False


def site_of(node: Node, operators: Registry) -> Site:
    operator = operators[node]
    return Site(
        node,
        operator.defaults | node.attributes,
        partial(operator.bind, node),
        partial(_infer_subgraph, node, operators),
    )


def _infer_subgraph(
    node: Node, operators: Registry, graph: Graph, input_types: Sequence[ValueType | None]
) -> list[ValueType | None]:
    for inner, outer in zip(graph.captures, node.captures, strict=True):
        inner.type = outer.type
        inner.elements = outer.contents
    for value, value_type in zip(graph.inputs, input_types, strict=True):
        value.type = value_type
    infer_shapes(graph, operators)
    return [value.type for value in graph.outputs]


def output_types(operator: Operator, site: Site) -> list[ValueType | None]:
    count = len(site.node.outputs)
    if operator.types:
        types = _attempt(operator.types, site)
        if types is None:
            for subgraph in site.node.subgraphs.values():
                site.infer(subgraph, [None] * len(subgraph.inputs))
        return _one_each(list(types or ()), count)
    element_types = _attempt(operator.dtype or _constrained_dtypes, site)
    shapes = _attempt(operator.shape, site) if operator.shape else None
    return [
        None if dtype is None and shape is None else TensorType(dtype, _completed(shape))
        for dtype, shape in zip(
            _one_each(element_types, count), _one_each(shapes, count), strict=True
        )
    ]


def _constrained_dtypes(site: Site) -> list[DType | None]:
    node = site.node
    sources = output_dtypes(node.domain, node.op_type, node.version)
    padded = [*sources, *sources[-1:] * len(node.outputs)][: len(node.outputs)]
    return [
        (site.value(source).dtype if site.has(source) else None)
        if isinstance(source, int)
        else source
        for source in padded
    ]


def _one_each(answer: Any, count: int) -> list[Any]:
    return (answer + [None] * count)[:count] if isinstance(answer, list) else [answer] * count


def _completed(shape: PartialShape | None) -> symbolic.Shape | None:
    if shape is None or len(shape) > MAX_RANK:
        return None
    sizes = (d if d is None or isinstance(d, Expr) else int(d) for d in shape)
    return tuple(
        symbolic.unknown() if d is None or (isinstance(d, int) and d < 0) else d for d in sizes
    )


def _without_shapes(value_type: Any) -> Any:
    if isinstance(value_type, TensorType):
        return TensorType(value_type.dtype)
    if hasattr(value_type, "element"):
        return type(value_type)(_without_shapes(value_type.element))
    return value_type


def _contents(operator: Operator, site: Site) -> Sequence[Any]:
    """The elements of each output, or an empty list if they cannot be known."""
    contents = _attempt(_evaluate, site)
    if contents is None and operator.values and all(map(_holds_dimensions, site.node.outputs)):
        contents = _attempt(operator.values, site)
    if contents is None:
        return []
    return contents if isinstance(contents, tuple | list) else [contents]


def _evaluate(site: Site) -> Any:
    if not all(_is_small(value) for value in site.node.operands):
        raise Unknown
    positions = range(len(site.node.inputs))
    operands = [site.array(position) if site.has(position) else None for position in positions]
    return site.function()(*operands)


def _settled(contents: Any, value: Value) -> Array | None:
    """The contents in the value's own type once nothing in them is symbolic."""
    array = np.asarray(contents)
    if array.shape != value.shape:
        return None
    if array.dtype == object and any(isinstance(element, Expr) for element in array.flat):
        return array
    try:
        return array.astype(value.dtype)
    except OverflowError:
        return None


def _is_small(value: Value) -> bool:
    known = value.type
    if not isinstance(known, TensorType) or known.shape is None or known.dtype is None:
        return False
    count = 1
    for size in known.shape:
        if not isinstance(size, int) or size > MAX_TRACKED_ELEMENTS:
            return False
        count *= size
    return count <= MAX_TRACKED_ELEMENTS and known.dtype != STRING


def _holds_dimensions(value: Value) -> bool:
    return value.dtype is not None and (value.dtype == BOOL or is_integer(value.dtype))


def _attempt(rule: Callable[[Site], _Result], site: Site) -> _Result | None:
    try:
        return rule(site)
    except RULE_FAILURES:
        return None
