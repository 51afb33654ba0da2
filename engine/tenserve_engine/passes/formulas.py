"""Gathers neighbouring elementwise operators into formulas, which make one pass over memory."""

from itertools import zip_longest
from typing import Any

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Node, Value
from tenserve_engine.ops.fused.formula import (
    MAX_INPUTS,
    MAX_OPERATIONS,
    STANDARD_OPERATIONS,
    Formula,
    Operation,
)
from tenserve_engine.passes.patterns import fused, ops
from tenserve_engine.passes.products import any_product, changed
from tenserve_engine.passes.quantized.grids import clip_bounds, dequantize, grid_of, quantize
from tenserve_engine.passes.queries import is_float32, number, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule


def _unary(edit: Editor, x: Value, *operations: tuple[str, dict[str, Any]]) -> Value:
    chain = (Operation(name, (index,), details) for index, (name, details) in enumerate(operations))
    return edit.fuse("Formula", x, formula=Formula(1, tuple(chain)))


@rule(lambda: ops.any_of(*STANDARD_OPERATIONS)())
def start_formula(edit: Editor) -> Replacement:
    node = edit.root
    given, attributes = node.operands, edit.attributes(node.outputs[0])
    if node.version < 7 or not is_float32(*given) or len(given) > 2:
        return None
    if len(given) == 1 and node.op_type in ("Min", "Max"):
        return given[0]
    if node.op_type == "PRelu" and not _fits_within(given[1], given[0]):
        return None
    if attributes.get("approximate", "none") not in ("none", "tanh"):
        return None
    pairs = list(zip(given, _inline_constants(node), strict=True))
    inputs = list(dict.fromkeys(x for x, constant in pairs if constant is None))
    operands = (inputs.index(x) if constant is None else constant for x, constant in pairs)
    operation = Operation(node.op_type, tuple(operands), attributes)
    return edit.fuse("Formula", *inputs, formula=Formula(len(inputs), (operation,)))


def _inline_constants(node: Node) -> list[float | None]:
    """The number that each operand can be written as. One at least must remain an input."""
    if len(node.operands) == 1:
        return [None]
    a, b = node.operands
    if (second := number(b, a)) is not None:
        return [None, second]
    return [None if node.op_type == "PRelu" else number(a, b), None]


def _fits_within(part: Value, whole: Value) -> bool:
    if part.shape is None or whole.shape is None or len(part.shape) > len(whole.shape):
        return False
    return all(a in (1, b) for a, b in zip(part.shape[::-1], whole.shape[::-1], strict=False))


@rule(lambda x: ops.Clip(x))
def clip_to_formula(edit: Editor, x: Value) -> Replacement:
    if not is_float32(x):
        return None
    bounds = clip_bounds(edit, edit.result)
    if bounds is None:
        return Decline("a formula needs the bounds of a Clip to be constants")
    return _unary(edit, x, ("Clamp", {"low": bounds[0], "high": bounds[1]}))


@rule(lambda x, power: ops.Pow(x, power))
def square_to_product(edit: Editor, x: Value, power: Value) -> Replacement:
    if not is_float32(x) or power.constant is None or power.constant.tolist() not in (2, 3):
        return None
    square = edit.add("Mul", x, x)
    return square if power.constant == 2 else edit.add("Mul", square, x)


@rule(lambda x: dequantize(quantize(x).named("levels")))
def requantization_to_formula(edit: Editor, x: Value, levels: Value) -> Replacement:
    """Quantizing and at once dequantizing only rounds, so its neighbours stay in floats."""
    grid, kind = grid_of(levels), levels.dtype
    if grid is None or grid != grid_of(edit.result) or kind is None or kind.kind not in "iu":
        return None
    step, zero = grid
    limits = np.array([np.iinfo(kind).min - zero, np.iinfo(kind).max - zero], np.float32)
    low, high = (limits * np.float32(step)).tolist()
    rounding = "RoundToStep", {"step": step, "low": low}
    return _unary(edit, x, rounding, ("Clamp", {"low": low, "high": high}))


@rule(lambda: fused.Formula())
def merge_formulas(edit: Editor) -> Replacement:
    for value in edit.root.operands:
        is_private_formula = next(edit.peel(fused.Formula(), value), None) is not None
        if not is_private_formula or _is_smaller(value, edit.result):
            continue
        if merged := _merged(edit, producer_of(value), edit.root):
            return merged
    return None


def _merged(edit: Editor, inner: Node, outer: Node) -> Value | None:
    first, second = inner.attributes["formula"], outer.attributes["formula"]
    operands = inner.operands + outer.operands
    inputs = list(dict.fromkeys(x for x in operands if x.producer is not inner))
    if len(inputs) > MAX_INPUTS or len(first.operations + second.operations) > MAX_OPERATIONS:
        return None
    start = len(inputs) + len(first.operations)
    places = {x: index for index, x in enumerate(inputs)} | {inner.outputs[0]: start - 1}
    operations = (
        *_renumbered(first, [places[x] for x in inner.operands], len(inputs)),
        *_renumbered(second, [places[x] for x in outer.operands], start),
    )
    return edit.fuse("Formula", *inputs, formula=Formula(len(inputs), operations))


def _is_smaller(part: Value, whole: Value) -> bool:
    """Whether `part` is broadcast in `whole`, where merging would compute it many times over."""
    pairs = zip_longest(reversed(part.shape or ()), reversed(whole.shape or ()), fillvalue=1)
    return part.shape is not None and any(a == 1 != b for a, b in pairs)


def _renumbered(formula: Formula, inputs: list[int], start: int) -> tuple[Operation, ...]:
    places = [*inputs, *range(start, start + len(formula.operations))]
    return tuple(
        o._replace(operands=tuple(places[x] if type(x) is int else x for x in o.operands))
        for o in formula.operations
    )


@rule(lambda: fused.Formula(any_product()))
def absorb_activation(edit: Editor, product: Value) -> Replacement:
    if len(edit.root.inputs) > 1 or edit.attributes(product)["activation"]:
        return None
    return changed(edit, product, {}, activation=edit.root.attributes["formula"])


RULES = [
    start_formula,
    clip_to_formula,
    square_to_product,
    requantization_to_formula,
    merge_formulas,
]
EPILOGUES = [absorb_activation]
