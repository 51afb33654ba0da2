"""Finds scaled dot-product attention.

Its kernel reads operands by their strides, so the reshapes and transposes around it need not be
matched: they are views.
"""

import math
from typing import NamedTuple

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, ops
from tenserve_engine.passes.queries import integers, is_float32, number, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_X, _Y, _CONDITION = Pattern(name="x"), Pattern(name="y"), Pattern(name="condition")
_MOST_MASKS = 3
_BY_HEAD = (0, 2, 1, 3)
# Adding this to a finite score gives what writing it over the score does.
_ABSORBING = -1e30


class _Masking(NamedTuple):
    """An Add or a Where that turns `scores` into `masked`. `term` is what it adds or writes."""

    masked: Value
    scores: Value
    term: Value

    @property
    def selects(self) -> bool:
        return producer_of(self.masked).op_type == "Where"


class _Scores(NamedTuple):
    """Attention scores, as a scaled product and the masks that are then applied to it."""

    query: Value
    keys: Value
    scale: float
    maskings: tuple[_Masking, ...] = ()


def _weights(scores: Pattern) -> Pattern:
    plain = ops.Softmax(scores).named("softmax")
    return plain | ops.Where(ops.IsNaN(plain), Pattern(name="fallback"), plain)


@rule(lambda scores, values: ops.MatMul(_weights(scores), values))
def fuse_attention(
    edit: Editor, scores: Value, softmax: Value, values: Value, fallback: Value | None = None
) -> Replacement:
    rank = scores.rank
    if rank not in (3, 4):
        return Decline("attention needs scores that are known to have rank 3 or 4")
    if edit.attributes(softmax)["axis"] not in (-1, rank - 1):
        return Decline("attention needs a Softmax over the last axis")
    found = _scaled_product(edit, scores, _MOST_MASKS)
    if found is None:
        return Decline("attention needs scores that are a private product, only scaled and masked")
    if fallback and number(fallback, softmax) != 0:
        return Decline("attention can replace a NaN weight only by 0")
    query, query_scale = _unscaled(edit, found.query)
    keys, key_scale = _unscaled(edit, found.keys)
    mask = _one_mask(edit, found.maskings)
    if not is_float32(query, keys, values, mask):
        return Decline("attention needs float32 operands")
    if min(x.rank or 0 for x in (query, keys, values)) < 2:
        return Decline("attention needs queries, keys and values of a known rank of 2 or more")
    keys, values, group = _ungrouped(edit, query, keys, values)
    selects = any(masking.selects for masking in found.maskings)
    return edit.fuse(
        "Attention",
        *(query, keys, values, mask),
        scale=found.scale * query_scale * key_scale,
        zero_undefined=fallback is not None,
        hiding=_ABSORBING / 2 if selects else -math.inf,
        group=group,
    )


def _unscaled(edit: Editor, value: Value) -> tuple[Value, float]:
    for found in edit.peel(ops.any_of("Mul", "Div")(_X, _Y), value):
        factor = number(found["y"], found["x"])
        if factor and math.isfinite(factor):
            return found["x"], factor if producer_of(value).op_type == "Mul" else 1 / factor
    return value, 1.0


def _scaled_product(edit: Editor, scores: Value, most_masks: int) -> _Scores | None:
    product, scale = _unscaled(edit, scores)
    for found in edit.peel(ops.MatMul(_X, _Y), product):
        return _Scores(found["x"], found["y"], scale)
    if not most_masks:
        return None
    masked = ops.Add(_X, _Y) | ops.Where(_CONDITION, _X, _Y) | ops.Where(_CONDITION, _Y, _X)
    for found in edit.peel(masked, scores):
        masking, fill = _Masking(scores, found["x"], found["y"]), number(found["y"], found["x"])
        if masking.selects and (fill is None or fill > _ABSORBING):
            continue
        if inner := _scaled_product(edit, masking.scores, most_masks - 1):
            return inner._replace(maskings=(*inner.maskings, masking))
    return None


def _one_mask(edit: Editor, maskings: tuple[_Masking, ...]) -> Value | None:
    """What the maskings would make of scores that were all zero."""
    mask = None
    for masking in maskings:
        if masking.selects:
            beneath = mask or Value.of(np.zeros((), np.float32))
            inputs = producer_of(masking.masked).inputs
            mask = edit.add("Where", *(beneath if x is masking.scores else x for x in inputs))
        else:
            mask = edit.add("Add", mask, masking.term) if mask else masking.term
    return mask


def _ungrouped(edit: Editor, query: Value, keys: Value, values: Value) -> tuple[Value, Value, int]:
    """Undo the copies by which grouped-query attention gives each query head its own keys."""
    for found in edit.peel(ops.Transpose(_X), keys):
        if query.rank == 4 and edit.attributes(keys)["perm"] == (0, 1, 3, 2):
            own_keys, group = repeated_heads(edit, found["x"])
            own_values, value_group = repeated_heads(edit, values)
            if 1 < group == value_group:
                return edit.add("Transpose", own_keys, perm=(0, 1, 3, 2)), own_values, group
    return keys, values, 1


def split_heads(
    edit: Editor, x: Value, heads: int, depth: int, order: tuple[int, ...] = _BY_HEAD
) -> Value:
    """[batch, token, feature] as [batch, head, token, depth], or in another order of those."""
    return edit.add("Transpose", edit.add("Reshape", x, integers(0, 0, heads, depth)), perm=order)


def merge_heads(edit: Editor, x: Value, width: int) -> Value:
    return edit.add("Reshape", edit.add("Transpose", x, perm=_BY_HEAD), integers(0, 0, width))


def repeated_heads(edit: Editor, value: Value) -> tuple[Value, int]:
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
