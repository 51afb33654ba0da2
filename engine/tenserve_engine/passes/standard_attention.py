"""Turns the standard's Attention operator, in its usual forms, into the fused one."""

from typing import Any

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Shape, Value
from tenserve_engine.ir.dtypes import BOOL, FLOAT32
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.attention import merge_heads, repeated_heads, split_heads
from tenserve_engine.passes.patterns import ops
from tenserve_engine.passes.queries import input_of, is_float32, may_equal
from tenserve_engine.passes.rewriter import Editor, Replacement, rule


def _is_plain(attributes: dict[str, Any]) -> bool:
    unbounded = attributes["left_window_size"] == attributes["right_window_size"] == -1
    return unbounded and not attributes["softcap"] and attributes["scale"] != 0


def _in_heads(edit: Editor, x: Value, heads: int) -> Value:
    """[batch, token, feature] as [batch, head, token, depth]; other shapes as they are."""
    width = x.shape[2] if x.shape and x.rank == 3 else None
    if not isinstance(width, int) or heads < 1 or not width or width % heads:
        return x
    return split_heads(edit, x, heads, width // heads)


def _may_mask(mask: Value, rows: Shape) -> bool:
    """`rows` is the shape of the scores without their last axis."""
    if not mask.shape or len(mask.shape) > 4 or mask.dtype not in (BOOL, FLOAT32):
        return False
    pairs = zip(mask.shape[-2::-1], rows[::-1], strict=False)
    return all(own == 1 or may_equal((own,), (size,)) for own, size in pairs)


@rule(lambda query, key, value: ops.Attention(query, key, value))
def lower_attention(edit: Editor, query: Value, key: Value, value: Value) -> Replacement:
    attributes, mask = edit.attributes(edit.result), input_of(edit.result, 3)
    has_cache = len(edit.root.inputs) > 4 or len(edit.root.outputs) > 1
    if has_cache:
        return Decline("fused attention takes no cache, and has only one output")
    if not _is_plain(attributes):
        return Decline("fused attention has no window or soft cap")
    if not is_float32(query, key, value):
        return Decline("fused attention needs float32 operands")
    if not query.rank == key.rank == value.rank or attributes["softmax_precision"] > 1:
        return Decline("fused attention needs operands of one rank, and a float32 softmax")
    (own_key, group), (own_value, value_group) = (repeated_heads(edit, x) for x in (key, value))
    if group == value_group:
        key, value = own_key, own_value
    q = _in_heads(edit, query, attributes["q_num_heads"])
    k, v = (_in_heads(edit, x, attributes["kv_num_heads"]) for x in (key, value))
    if not (q.shape and k.shape and v.shape) or {q.rank, k.rank, v.rank} != {4}:
        return Decline("fused attention needs operands that are known to divide into heads")
    (batch, heads, tokens, depth), (_, shared, keys, _) = q.shape, k.shape
    if not (isinstance(heads, int) and isinstance(shared, int) and isinstance(depth, int)):
        return Decline("fused attention needs a fixed number and width of heads")
    expected = batch, shared, keys, depth
    if (
        heads % shared
        or not may_equal(k.shape, expected)
        or not may_equal(v.shape[:3], expected[:3])
    ):
        return Decline("the heads or lengths of the queries, keys and values do not match")
    causal = bool(attributes["is_causal"])
    if causal and (mask or tokens != keys):
        return Decline("fused causal attention needs as many keys as queries, and no mask")
    if mask and not _may_mask(mask, q.shape[:3]):
        return Decline("fused attention needs a bool or float32 mask that fits the scores")

    bias = sees_any_key = None
    if mask:
        count = edit.add("Shape", k, start=2, end=3)
        bias, sees_any_key = edit.add_node("MaskBias", FUSED, 1, [mask, count], {}, 2)
    y = edit.fuse(
        "Attention",
        *(q, edit.add("Transpose", k, perm=(0, 1, 3, 2)), v, bias),
        scale=attributes["scale"] or depth**-0.5,
        causal=causal,
        group=heads // shared,
    )
    if sees_any_key:
        y = edit.add("Mul", y, sees_any_key)
    if query.rank == 4:
        return y
    width = heads * v.shape[3]
    assert isinstance(width, int)
    return merge_heads(edit, y, width)


RULES = [lower_attention]
