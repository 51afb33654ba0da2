"""Removes work: shape arithmetic, what is computed twice, and what changes nothing."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import MAX_TRACKED_ELEMENTS
from tenserve_engine.ir import Graph, Node, Value, dims
from tenserve_engine.ir.dtypes import STRING, to_code
from tenserve_engine.ops import Registry
from tenserve_engine.passes.folding import Folding
from tenserve_engine.passes.patterns import ops
from tenserve_engine.passes.queries import input_of, number
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule


class ShapeArithmetic:
    """Computes each symbolic tensor straight from the values that its symbols first appear in."""

    def __init__(self, sources: list[Value]) -> None:
        self._places: dict[dims.Symbol, tuple[Value, int]] = {}
        self._note(sources)

    def __call__(self, edit: Editor) -> Replacement:
        node = edit.root
        self._note(node.operands)
        result = node.outputs[0]
        if result.elements is None or len(node.outputs) > 1 or node.op_type == "Dimensions":
            return None
        elements = tuple(e if isinstance(e, dims.Expr) else int(e) for e in result.elements.flat)
        symbols = sorted(dims.symbols_of(*elements), key=lambda symbol: symbol.serial)
        if not symbols or not all(symbol in self._places for symbol in symbols):
            return None
        tensors, axes = zip(*(self._places[symbol] for symbol in symbols), strict=True)
        if not all(map(edit.exists, tensors)):
            return None
        return edit.fuse(
            "Dimensions",
            *tensors,
            sources=tuple(zip(symbols, axes, strict=True)),
            elements=elements,
            shape=result.elements.shape,
            dtype=result.dtype,
        )

    def _note(self, values: list[Value]) -> None:
        for value in values:
            for axis, dim in enumerate(value.shape or ()):
                if symbol := dims.as_symbol(dim):
                    self._places.setdefault(symbol, (value, axis))


class CommonSubexpressions:
    """A rule that replaces a node by an equal, earlier one."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, edit: Editor) -> Replacement:
        node = edit.root
        if edit.operators[node].random or node.subgraphs:
            return None
        attributes = tuple((name, _key(value)) for name, value in sorted(node.attributes.items()))
        inputs = tuple(map(_key, node.inputs))
        key = node.domain, node.op_type, node.version, len(node.outputs), attributes, inputs
        twin = self._seen.get(key)
        if twin and edit.exists(twin.outputs[0]):
            return twin.outputs
        self._seen[key] = node
        return None


def _key(item: Any) -> Hashable:
    """Small arrays and lists are equal by content and large ones by identity."""
    array = item.constant if isinstance(item, Value) else item
    if not isinstance(array, np.ndarray):
        if isinstance(item, tuple):
            return id(item) if len(item) > MAX_TRACKED_ELEMENTS else tuple(map(_key, item))
        return repr(item) if isinstance(item, float) else item
    if array.size > MAX_TRACKED_ELEMENTS or array.dtype == STRING:
        return item if isinstance(item, Value) else id(item)
    return array.dtype, array.shape, array.tobytes()


@rule(lambda condition: ops.If(condition))
def take_known_branch(edit: Editor, condition: Value) -> Replacement:
    if condition.constant is None or condition.constant.size != 1:
        return None
    branch = "then_branch" if condition.constant.item() else "else_branch"
    return edit.inline(edit.root.subgraphs[branch])


@rule(lambda x: ops.Identity(x))
def drop_identity(edit: Editor, x: Value) -> Replacement:
    return x


@rule(lambda x: ops.any_of("Cast", "CastLike")(x))
def drop_cast_to_same_type(edit: Editor, x: Value) -> Replacement:
    # Casts to the narrowest floats saturate infinities, even from the same type.
    if x.dtype is None or "float8" in x.dtype.name:
        return None
    return x if x.dtype == edit.result.dtype else None


@rule(lambda x, like: ops.CastLike(x, like))
def cast_to_known_type(edit: Editor, x: Value, like: Value) -> Replacement:
    """Without `like` as an operand, the node can be folded and `like` can be fused."""
    if like.dtype is None:
        return None
    return edit.add("Cast", x, to=to_code(like.dtype), **edit.root.attributes)


@rule(lambda x: ops.Dropout(x))
def drop_dropout(edit: Editor, x: Value) -> Replacement:
    training = input_of(edit.result, 2)
    if training is not None and (training.constant is None or training.constant.any()):
        return None
    return x


@rule(lambda x: ops.any_of("Reshape", "Expand", "Flatten", "Slice", "Tile")(x))
def drop_change_to_same_shape(edit: Editor, x: Value) -> Replacement:
    result = edit.result
    steps = input_of(result, 4)
    forward = steps is None or (steps.constant is not None and (steps.constant > 0).all())
    # A shape that arrives at run time may be one that the operator must refuse.
    known = all(value.contents is not None for value in edit.root.operands[1:])
    return x if known and forward and x.shape is not None and x.shape == result.shape else None


@rule(lambda x, amounts: ops.Pad(x, amounts))
def drop_padding_by_nothing(edit: Editor, x: Value, amounts: Value) -> Replacement:
    if amounts.constant is None or amounts.constant.any():
        return None
    return x if x.shape is not None and x.shape == edit.result.shape else None


@rule(lambda x, one: ops.Mul(x, one) | ops.Div(x, one))
def drop_scaling_by_one(edit: Editor, x: Value, one: Value) -> Replacement:
    return x if number(one, x) == 1 else None


_IDENTITIES = [
    take_known_branch,
    drop_identity,
    drop_cast_to_same_type,
    cast_to_known_type,
    drop_dropout,
    drop_change_to_same_shape,
    drop_padding_by_nothing,
    drop_scaling_by_one,
]


def simplifications(graph: Graph, operators: Registry, folding: Folding) -> list[Rule]:
    """The rules for one sweep of one graph. Those that know an operator by name must trust it."""
    return [
        Rule(None, folding),
        Rule(None, ShapeArithmetic(graph.inputs + graph.captures)),
        *([] if operators.replaces_built_ins else _IDENTITIES),
        Rule(None, CommonSubexpressions()),
    ]
