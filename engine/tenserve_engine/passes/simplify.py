"""Removes work: folds constants, evaluates shape arithmetic, and shares what is computed twice."""

import contextvars
from collections.abc import Hashable
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import MAX_TRACKED_ELEMENTS
from tenserve_engine.ir import Node, Value, dims
from tenserve_engine.ir.dtypes import STRING, to_code
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.passes.patterns import ops
from tenserve_engine.passes.queries import input_of, number
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule

# Dequantized weights are four times the size of their source. All else that grows shares a budget.
_FREE_GROWTH = 4
_LARGEST_NEW_CONSTANT = 4 * 2**20
_GROWTH_BUDGET = 128 * 2**20


class Folding:
    def __init__(self) -> None:
        self._budget = _GROWTH_BUDGET

    def __call__(self, edit: Editor) -> Replacement:
        node, operator = edit.root, edit.operators[edit.root]
        known = [value.elements for value in node.outputs]
        if all(elements is not None and elements.dtype != object for elements in known):
            return [Value.of(elements) for elements in known if elements is not None]
        if operator.random or node.subgraphs or any(v.constant is None for v in node.operands):
            return None
        source = sum(value.constant.nbytes for value in node.operands if value.constant is not None)
        limit = _FREE_GROWTH * source + min(_LARGEST_NEW_CONSTANT, self._budget)
        if sum(map(_predicted_bytes, node.outputs)) > limit:
            return None
        context = contextvars.copy_context()
        context.run(memory_limit.set, limit)
        try:
            results = context.run(operator.bind(node), *(v and v.constant for v in node.inputs))
        except Exception:
            return None  # If the node ever runs, that is the time to report it.
        results = results if isinstance(results, tuple) else (results,)
        if not all(isinstance(result, np.ndarray | np.generic) for result in results):
            return None
        size = sum(result.nbytes for result in results)
        # A chain of nodes that each double a constant must run out of budget too.
        narrow = any(value.dtype and value.dtype.itemsize < 4 for value in node.operands[:1])
        growth = max(
            0, size - source * (_FREE_GROWTH if narrow and results[0].itemsize == 4 else 1)
        )
        if growth > self._budget:
            return None
        self._budget -= growth
        return [Value.of(np.asarray(result)) for result in results]


def _predicted_bytes(value: Value) -> int:
    size = dims.product(value.shape or ())
    return size * (value.dtype.itemsize if value.dtype else 8) if isinstance(size, int) else 0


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
        if not symbols or not all(
            s in self._places and edit.exists(self._places[s][0]) for s in symbols
        ):
            return None
        return edit.fuse(
            "Dimensions",
            *(self._places[symbol][0] for symbol in symbols),
            sources=tuple((symbol, self._places[symbol][1]) for symbol in symbols),
            elements=elements,
            shape=result.elements.shape,
            dtype=result.dtype,
        )

    def _note(self, values: list[Value]) -> None:
        for value in values:
            for axis, dim in enumerate(value.shape or ()):
                if symbol := dims.as_symbol(dim):
                    self._places.setdefault(symbol, (value, axis))


class Sharing:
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
    """Small arrays are equal by content and large ones by identity."""
    array = item.constant if isinstance(item, Value) else item
    if not isinstance(array, np.ndarray):
        return repr(item) if isinstance(item, float) else item
    if array.size > MAX_TRACKED_ELEMENTS or array.dtype == STRING:
        return item if isinstance(item, Value) else id(item)
    return array.dtype, array.shape, array.tobytes()


@rule(lambda condition: ops.If(condition))
def take_known_branch(edit: Editor, condition: Value) -> Replacement:
    if condition.constant is None or condition.constant.size != 1:
        return None
    return edit.inline(
        edit.root.subgraphs["then_branch" if condition.constant.item() else "else_branch"]
    )


@rule(lambda x: ops.Identity(x))
def drop_identity(edit: Editor, x: Value) -> Replacement:
    return x


@rule(lambda x: ops.any_of("Cast", "CastLike")(x))
def drop_cast_to_same_type(edit: Editor, x: Value) -> Replacement:
    # Casts to the narrowest floats saturate infinities, even from the same type.
    same = x.dtype is not None and x.dtype == edit.root.outputs[0].dtype
    return x if same and x.dtype is not None and "float8" not in x.dtype.name else None


@rule(lambda x, like: ops.CastLike(x, like))
def cast_to_known_type(edit: Editor, x: Value, like: Value) -> Replacement:
    """Without `like` as an operand, the node can be folded and `like` can be fused."""
    if like.dtype is None:
        return None
    return edit.add("Cast", x, to=to_code(like.dtype), **edit.root.attributes)


@rule(lambda x: ops.Dropout(x))
def drop_dropout(edit: Editor, x: Value) -> Replacement:
    training = input_of(edit.root.outputs[0], 2)
    return (
        x
        if training is None or (training.constant is not None and not training.constant.any())
        else None
    )


@rule(lambda x: ops.any_of("Reshape", "Expand", "Flatten", "Slice", "Tile")(x))
def drop_change_to_same_shape(edit: Editor, x: Value) -> Replacement:
    result = edit.root.outputs[0]
    steps = input_of(result, 4)
    forward = steps is None or (steps.constant is not None and (steps.constant > 0).all())
    # A shape that arrives at run time may be one that the operator must refuse.
    known = all(v.constant is not None or v.elements is not None for v in edit.root.operands[1:])
    return x if known and forward and x.shape is not None and x.shape == result.shape else None


@rule(lambda x, one: ops.Mul(x, one) | ops.Div(x, one))
def drop_scaling_by_one(edit: Editor, x: Value, one: Value) -> Replacement:
    return x if number(one, x) == 1 else None


def simplifications(sources: list[Value], folding: Folding) -> list[Rule]:
    """The rules for one graph, whose inputs and captures are `sources`."""
    return [
        Rule(None, folding),
        Rule(None, ShapeArithmetic(sources)),
        take_known_branch,
        drop_identity,
        drop_cast_to_same_type,
        cast_to_known_type,
        drop_dropout,
        drop_change_to_same_shape,
        drop_scaling_by_one,
        Rule(None, Sharing()),
    ]
