"""Finds scaled dot-product attention.

Its kernel reads operands by their strides, so the reshapes and transposes around it need not be
matched: they are views.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, ops
from tenserve_engine.passes.queries import is_float32, number
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_X, _Y, _CONDITION = Pattern(name="x"), Pattern(name="y"), Pattern(name="condition")
_MOST_MASKS = 3
# Adding this to a score gives what writing it over the score does.
_ABSORBING = -1e30


def _weights(scores: Pattern) -> Pattern:
    plain = ops.Softmax(scores).named("softmax")
    return plain | ops.Where(ops.IsNaN(plain), Pattern(name="fallback"), plain)


@rule(lambda scores, values: ops.MatMul(_weights(scores), values))
def fuse_attention(
    edit: Editor, scores: Value, softmax: Value, values: Value, fallback: Value | None = None
) -> Replacement:
    rank = scores.rank or 0
    if rank not in (3, 4) or edit.attributes(softmax)["axis"] not in (-1, rank - 1) or not is_float32(values):
        return None
    found = _scaled_product(edit, scores, _MOST_MASKS)
    if found is None or (fallback and number(fallback, softmax) != 0):
        return None
    product, scale, masks = found
    (query, query_scale), (keys, key_scale) = (_unscaled(edit, x) for x in product)
    if min(x.rank or 0 for x in (query, keys, values)) < 2:
        return None
    mask = None
    for make in masks:
        mask = edit.add("Add", mask, make()) if mask else make()
    if not is_float32(query, keys, mask):
        return None
    (keys, values), group = _ungrouped(edit, query, keys, values)
    return edit.fuse(
        "Attention",
        *(query, keys, values, mask),
        scale=scale * query_scale * key_scale,
        zero_undefined=fallback is not None,
        group=group,
    )


def _unscaled(edit: Editor, value: Value) -> tuple[Value, float]:
    for found in edit.peel(ops.any_of("Mul", "Div")(_X, _Y), value):
        factor = number(found["y"], found["x"])
        if factor and math.isfinite(factor) and value.producer:
            return found["x"], factor if value.producer.op_type == "Mul" else 1 / factor
    return value, 1.0


def _scaled_product(
    edit: Editor, scores: Value, masks: int
) -> tuple[tuple[Value, Value], float, list[Callable[[], Value]]] | None:
    """The two factors under the scores, their scale, and a way to make each mask that is added."""
    product, scale = _unscaled(edit, scores)
    for found in edit.peel(ops.MatMul(_X, _Y), product):
        return (found["x"], found["y"]), scale, []
    masked = ops.Add(_X, _Y) | ops.Where(_CONDITION, _X, _Y) | ops.Where(_CONDITION, _Y, _X)
    for found in edit.peel(masked, scores) if masks else ():
        fill = number(found["y"], found["x"])
        if "condition" in found and (fill is None or fill > _ABSORBING):
            continue
        if inner := _scaled_product(edit, found["x"], masks - 1):
            return inner[0], inner[1], [*inner[2], partial(_additive_mask, edit, scores, **found)]
    return None


def _additive_mask(
    edit: Editor, masked: Value, x: Value, y: Value, condition: Value | None = None
) -> Value:
    if condition is None or masked.producer is None:
        return y
    zero = Value.of(np.zeros((), np.float32))
    return edit.add("Where", *(zero if v is x else v for v in masked.producer.inputs))


def _ungrouped(
    edit: Editor, query: Value, keys: Value, values: Value
) -> tuple[tuple[Value, Value], int]:
    """Undo the copies by which grouped-query attention gives each query head its own keys."""
    for found in edit.peel(ops.Transpose(_X), keys):
        if query.rank == 4 and edit.attributes(keys)["perm"] == (0, 1, 3, 2):
            (own_keys, group), (own_values, same) = (
                _repeated(edit, x) for x in (found["x"], values)
            )
            if 1 < group == same:
                return (edit.add("Transpose", own_keys, perm=(0, 1, 3, 2)), own_values), group
    return (keys, values), 1


def _repeated(edit: Editor, value: Value) -> tuple[Value, int]:
    """The tensor whose heads `value` holds several times each, and how many times."""
    pattern = ops.Reshape(ops.Expand(ops.Unsqueeze(_X).named("spread")).named("copies"))
    for found in edit.peel(pattern, value):
        shapes = [v.shape or () for v in (found["x"], found["spread"], found["copies"], value)]
        own, spread, copies, merged = shapes
        if list(map(len, shapes)) == [4, 5, 5, 4] and spread == (*own[:2], 1, *own[2:]):
            group = copies[2]
            kept = copies == (*own[:2], group, *own[2:])
            if isinstance(group, int) and kept and merged == (own[0], own[1] * group, *own[2:]):
                return found["x"], group
    return value, 1


RULES = [fuse_attention]
