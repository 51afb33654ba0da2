"""The standard's attention operators."""

import math
from typing import Annotated, Literal, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Shape, TensorType, dtypes
from tenserve_engine.ops import budget
from tenserve_engine.ops.batch_rules import batch_first
from tenserve_engine.ops.nn.attention.core import (
    Band,
    Stage,
    after_past,
    as_bias,
    attend,
    first_keys,
    merge_heads,
    per_head_product,
    require_matching_heads,
    scaled,
    split_heads,
)
from tenserve_engine.ops.nn.softmax import softmax
from tenserve_engine.ops.registry import Body, PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import require_rank, require_shape, require_within
from tenserve_engine.ops.tensor.precision import as_float, widened

_PREVIEW = "ai.onnx.preview"


def in_heads(shape: Shape, heads: int) -> Shape:
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)


def _attention_shapes(site: Site) -> list[PartialShape | None]:
    batch, heads, tokens, width = in_heads(site.shape(0), site["q_num_heads"])
    _, shared, keys, _ = in_heads(site.shape(1), site["kv_num_heads"])
    depth = in_heads(site.shape(2), site["kv_num_heads"])[3]
    keys = keys + site.shape(4)[2] if site.has(4) else keys
    return [
        (batch, heads, tokens, depth) if site.rank(0) == 4 else (batch, tokens, heads * depth),
        (batch, shared, keys, width),
        (batch, shared, keys, depth),
        (batch, heads, tokens, keys),
    ]


def _require_window_size(name: str, size: int) -> None:
    if size < -1:
        raise OperatorError(f"{name} is {size}; use -1 for no limit")


_WindowSize: TypeAlias = Annotated[int, _require_window_size]


def _mask_as_bias(mask: Array, keys: int) -> Array:
    if mask.dtype == bool:
        bias = as_bias(mask)
    else:
        bias = mask if dtypes.is_float(mask.dtype) else as_float(mask)
    if not bias.ndim or bias.shape[-1] >= keys:
        return bias
    missing = np.full((*bias.shape[:-1], keys - bias.shape[-1]), -np.inf, bias.dtype)
    return np.concatenate((bias, missing), -1)


@op("Attention", since=23, shape=_attention_shapes, rows=batch_first(0, 1, 2, 4, 5, 6, masks=[3]))
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: _WindowSize = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: _WindowSize = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    output_count: int = 1,
) -> tuple[Array, ...]:
    require_rank("the query", query, 3, 4)
    dtype, packed = query.dtype, query.ndim == 3
    if packed:
        query = split_heads("the query", query, q_num_heads)
        key = split_heads("the key", key, kv_num_heads)
        value = split_heads("the value", value, kv_num_heads)
    require_matching_heads(query, key, value)
    new = key.shape[2]
    key, value = after_past(key, value, past_key, past_value)
    keys = key.shape[2]
    offset: Array | int = keys - new
    biases = [] if mask is None else [_mask_as_bias(mask, keys)]
    if lengths is not None:
        if past_key is not None:
            raise OperatorError("nonpad_kv_seqlen cannot be given with a past key and value")
        require_shape("nonpad_kv_seqlen", lengths, len(query))
        require_within("nonpad_kv_seqlen", lengths, 0, keys)
        biases.append(as_bias(first_keys(lengths, keys)))
        offset = lengths - query.shape[2]
    band = Band(offset, left_window_size, 0 if is_causal else right_window_size)
    if scale == 0:
        query = np.zeros_like(query)
    if softmax_precision and dtypes.from_code(softmax_precision) == np.float64:
        query = query.astype(np.float64)
    y, scores = attend(
        query,
        key,
        value,
        biases,
        scale=scale,
        softcap=softcap,
        band=None if band.left == band.right == -1 else band,
        observe=Stage(qk_matmul_output_mode) if output_count > 3 else None,
    )
    y = (merge_heads(y) if packed else y).astype(dtype, copy=False)
    return y, key, value, scores.astype(dtype, copy=False)


def _score_dtype(query: DType, softmax_precision: int) -> DType:
    if softmax_precision:
        return dtypes.from_code(softmax_precision)
    return query if query.itemsize == 8 else dtypes.FLOAT32


def _flex_types(site: Site) -> list[TensorType]:
    query = site.shape(0)
    dtype = _score_dtype(site.dtype(0), site["softmax_precision"])
    for graph in site.node.subgraphs.values():
        site.infer(graph, [TensorType(dtype, (*query[:3], site.shape(1)[2]))])
    return [TensorType(site.dtype(0), (*query[:3], site.shape(2)[3]))]


def _modified(name: str, modifier: Body | None, scores: Array) -> Array:
    if modifier is None:
        return scores
    results = modifier(scores)
    if len(results) != 1:
        raise OperatorError(f"{name} has {len(results)} outputs; it must have one")
    require_shape(f"the output of {name}", results[0], *scores.shape)
    return np.asarray(results[0])


@op("FlexAttention", domain=_PREVIEW, types=_flex_types)
def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    /,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int = 0,
) -> Array:
    require_matching_heads(query, key, value)
    dtype = _score_dtype(query.dtype, softmax_precision)
    budget.reserve(math.prod(query.shape[:3]) * key.shape[2] * dtype.itemsize)
    scores = per_head_product(scaled(query, scale), widened(key).swapaxes(2, 3))
    weights = softmax(_modified("score_mod", score_mod, scores.astype(dtype, copy=False)))
    weights = widened(_modified("prob_mod", prob_mod, weights))
    return per_head_product(weights, widened(value)).astype(query.dtype, copy=False)
