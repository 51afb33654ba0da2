"""Token mixers that carry a state of fixed size from one call to the next."""

from typing import Literal, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.batch_rules import batch_first
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.nn.attention.core import (
    merge_heads,
    per_head_product,
    scaled,
    split_heads,
)
from tenserve_engine.ops.nn.convolution import Convolution, with_bias
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.activations import swish
from tenserve_engine.ops.tensor.operands import Positive, positive, require_rank, require_shape
from tenserve_engine.ops.tensor.precision import widened

ConvActivation: TypeAlias = Literal["none", "silu", "swish"]
UpdateRule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


def _convolution_shapes(site: Site) -> list[PartialShape | None]:
    history = (site.shape(1)[2] - 1) * site["dilation"]
    return [site.shape(0), (*site.shape(0)[:2], history)]


@op("CausalConvWithState", since=27, shape=_convolution_shapes, rows=batch_first(0, 3), slides=True)
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    /,
    *,
    activation: ConvActivation = "none",
    dilation: Positive = 1,
) -> tuple[Array, Array]:
    require_rank("the input", x, 3)
    require_rank("the weight", weight, 3)
    batch, channels, length = x.shape
    require_shape("the weight", weight, channels, 1, positive("the kernel's size", weight.shape[2]))
    history = (weight.shape[2] - 1) * dilation
    state = np.zeros((batch, channels, history), x.dtype) if state is None else state
    require_shape("past_state", state, batch, channels, history)
    samples = np.concatenate((state, x), 2)
    y = x
    if x.size:
        convolution = Convolution(dilations=(dilation,), group=channels)
        y = with_bias(convolution.convolve(widened(samples), widened(weight)), bias)
        y = y if activation == "none" else swish(y)
    return y.astype(x.dtype, copy=False), samples[:, :, length:].copy()


def _linear_shapes(site: Site) -> list[PartialShape | None]:
    batch, tokens, features = site.shape(0)
    heads = site["v_num_heads"] or site["kv_num_heads"]
    state = (heads, features // site["q_num_heads"], site.shape(2)[2] // heads)
    y = (batch, tokens, (site["v_num_heads"] or site["q_num_heads"]) * state[2])
    return [y, (batch, *state), (batch, tokens, *state)]


def _linear_dtypes(site: Site) -> list[DType | None]:
    return [site.dtype(0), *[site.dtype(3 if site.has(3) else 0)] * 2]


def _gate(name: str, x: Array | None, needed: bool, leading: Ints, *widths: int) -> Array | None:
    if (x is not None) != needed:
        raise OperatorError(f"this update_rule {'needs' if needed else 'takes no'} {name}")
    if x is None:
        return None
    require_shape(name, x, *leading, x.shape[-1] if x.shape[-1:] == widths[1:] else widths[0])
    return widened(x)


@op(
    "LinearAttention",
    since=27,
    shape=_linear_shapes,
    dtype=_linear_dtypes,
    rows=batch_first(*range(6)),
)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    /,
    *,
    kv_num_heads: Positive,
    q_num_heads: Positive,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:
    """`chunk_size` is a hint that changes no result."""
    heads = v_num_heads or kv_num_heads
    queries = scaled(split_heads("the query", query, q_num_heads), scale)
    keys = split_heads("the key", widened(key), kv_num_heads)
    values = split_heads("the value", widened(value), heads)
    if q_num_heads % kv_num_heads or (
        v_num_heads and (heads % kv_num_heads or q_num_heads != kv_num_heads)
    ):
        raise OperatorError(
            f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not form groups"
        )
    batch, _, tokens, width = queries.shape
    require_shape("the key", key, batch, tokens, kv_num_heads * width)
    require_shape("the value", value, batch, tokens, value.shape[2])
    if v_num_heads:
        queries, keys = (x.repeat(heads // kv_num_heads, 1) for x in (queries, keys))
    shape = (batch, heads, width, values.shape[3])
    state = np.zeros(shape, np.float32) if past is None else past.astype(np.float32)
    require_shape("past_state", state, *shape)
    decay = _gate("decay", decay, "gated" in update_rule, (batch, tokens), heads, heads * width)
    beta = _gate("beta", beta, "delta" in update_rule, (batch, tokens), heads, 1)
    retained = None if decay is None else np.exp(split_heads("decay", decay, heads))
    state_dtype = query.dtype if past is None else past.dtype
    states = np.empty((batch, tokens if output_count > 2 else 0, *shape[1:]), state_dtype)
    y = np.empty((*queries.shape[:3], shape[3]), query.dtype)
    for t in interruptible(range(tokens)):
        now = np.s_[:, :, t : t + 1]
        if retained is not None:
            state *= retained[now].mT
        update = values[now]
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - keys[now] @ state)
        state += keys[now].mT * update
        y[now] = per_head_product(queries[now], state)
        if output_count > 2:
            states[:, t] = state
    return merge_heads(y), state.astype(state_dtype, copy=False), states
