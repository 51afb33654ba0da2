"""Layers of hybrid decoders, such as Qwen3.5 and LFM2, as ONNX Runtime's builder writes them."""

import math
from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.batch_rules import batch_first, leading_axes
from tenserve_engine.ops.nn.attention import stateful
from tenserve_engine.ops.nn.attention.core import merge_heads, split_heads
from tenserve_engine.ops.nn.attention.rotary import angles_at, rotated
from tenserve_engine.ops.nn.normalization import rms_normalization
from tenserve_engine.ops.registry import MICROSOFT, Declaration, PartialShape, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.activations import sigmoid, softplus, swish
from tenserve_engine.ops.tensor.operands import (
    Positive,
    positive,
    require_min_rank,
    require_rank,
    require_shape,
)
from tenserve_engine.ops.tensor.precision import widened


def _convolution_shapes(site: Site) -> list[PartialShape | None]:
    shape, history = site.shape(0), (site.shape(1)[2] - 1) * site["dilation"]
    state = (shape[0], history, *shape[2:]) if site["channels_last"] else (*shape[:2], history)
    return [shape, state]


@op(
    "CausalConvWithState",
    domain=MICROSOFT,
    shape=_convolution_shapes,
    dtype=input_dtype,
    rows=batch_first(0, 3),
)
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    /,
    *,
    activation: stateful.ConvActivation = "none",
    channels_last: int = 0,
    dilation: Positive = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[Array, Array]:
    """The attributes with one choice are for GPUs, but ONNX Runtime saves them in any model."""
    require_min_rank(x, 3)
    features = x.shape[2:]

    def channels_first(steps: Array) -> Array:
        return steps.reshape(*steps.shape[:2], math.prod(steps.shape[2:])).mT

    if channels_last:
        x, state = channels_first(x), None if state is None else channels_first(state)
    y, state = stateful.causal_conv_with_state(
        x, weight, bias, state, activation=activation, dilation=dilation
    )
    if channels_last:
        y, state = (z.mT.reshape(len(z), z.shape[2], *features) for z in (y, state))
    return y, state


def _linear_shapes(site: Site) -> list[PartialShape | None]:
    batch, tokens, features = site.shape(0)
    queries, heads = site["q_num_heads"], site["kv_num_heads"]
    width = site.shape(2)[2] // heads
    return [
        (batch, tokens, max(queries, heads) * width),
        (batch, heads, features // queries, width),
    ]


def _linear_dtypes(site: Site) -> list[DType | None]:
    return [site.dtype(0), site.dtype(3 if site.has(3) else 0)]


def _repeat_heads(name: str, x: Array, heads: int, wanted: int) -> Array:
    if wanted % heads:
        raise OperatorError(f"the {heads} heads of {name} do not divide {wanted} value heads")
    return merge_heads(split_heads(name, x, heads).repeat(wanted // heads, 1))


@op(
    "LinearAttention",
    domain=MICROSOFT,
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
    state_window: Literal[0] = 0,
    update_rule: stateful.UpdateRule = "gated_delta",
) -> tuple[Array, ...]:
    """Unlike in the standard's operator, several value heads may share a query or key head."""
    require_rank("the key", key, 3)
    width = positive("the size of a head", split_heads("the query", query, q_num_heads).shape[3])
    key_heads = positive("the number of key heads", key.shape[2] // width)
    if key_heads < kv_num_heads:
        key = _repeat_heads("the key", key, key_heads, kv_num_heads)
    if q_num_heads < kv_num_heads:
        query = _repeat_heads("the query", query, q_num_heads, kv_num_heads)
    return stateful.linear_attention(
        *(query, key, value, past, decay, beta),
        kv_num_heads=kv_num_heads,
        q_num_heads=max(q_num_heads, kv_num_heads),
        scale=scale,
        update_rule=update_rule,
    )[:2]


_BY_TOKEN: Declaration = {
    "domain": MICROSOFT,
    "shape": like_input,
    "dtype": input_dtype,
    "rows": leading_axes(*range(4)),
}


@op("LinearAttentionGate", **_BY_TOKEN)
def linear_attention_gate(
    a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None, /, *, output_count: int
) -> tuple[Array, ...]:
    require_shape("dt_bias", dt_bias, *a.shape[-1:])
    require_shape("decay_scale", decay_scale, *a.shape[-1:])
    decay = (softplus(widened(a) + dt_bias) * decay_scale).astype(a.dtype, copy=False)
    if output_count == 1:
        return (decay,)
    if b is None:
        raise OperatorError("the output beta needs the input b")
    require_shape("b", b, *a.shape)
    return decay, sigmoid(b)


@op("GatedRMSNorm", **_BY_TOKEN)
def gated_rms_norm(
    x: Array,
    scale: Array,
    gate: Array,
    /,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Array:
    """Each run of features as long as `scale`, which is one head, is normalized apart."""
    require_min_rank(x, 1)
    require_rank("the scale", scale, 1)
    require_shape("the gate", gate, *x.shape)
    if x.shape[-1] % positive("the length of the scale", len(scale)):
        raise OperatorError(f"{x.shape[-1]} features do not divide into heads of {len(scale)}")
    heads = widened(x).reshape(-1, len(scale))
    normalized = rms_normalization(heads, widened(scale), epsilon=epsilon)[0].reshape(x.shape)
    opening = (sigmoid if activation == "sigmoid" else swish)(widened(gate))
    return np.asarray(normalized * opening, x.dtype)


@op("GatedAdd", **_BY_TOKEN)
def gated_add(x: Array, y: Array, gate: Array, /) -> Array:
    require_shape("Y", y, *x.shape)
    require_shape("the gate", gate, *x.shape[:-1], 1)
    return np.asarray(x + y * gate)


def _multimodal_rows(site: Site, position: int, axis: int) -> int | None:
    return 0 if (position, axis) in ((0, 0), (1, 1)) else None


@op(
    "MRotaryEmbedding", domain=MICROSOFT, shape=like_input, dtype=input_dtype, rows=_multimodal_rows
)
class MultimodalRotaryEmbedding:
    """Each pair of features turns by one of a token's three positions: time, height or width."""

    def __init__(
        self,
        *,
        mrope_section: Ints,
        interleaved: int = 0,
        is_packed_batching: int = 0,
        mrope_layout: Literal[0, 1] = 0,
        num_heads: int = 0,
        rotary_embedding_dim: int = 0,
        scale: float = 1.0,
    ) -> None:
        if len(mrope_section) != 3 or min(mrope_section) < 0 or not any(mrope_section):
            raise OperatorError(f"mrope_section is {list(mrope_section)}; give three lengths")
        self.sections, self.takes_turns = mrope_section, bool(mrope_layout)
        self.interleaved, self.heads, self.scale = bool(interleaved), num_heads, scale

    def __call__(self, x: Array, ids: Array, cos: Array, sin: Array, /) -> Array:
        require_rank("the input", x, 3, 4)
        pairs = sum(self.sections)
        require_shape("cos_cache", cos, *cos.shape[:1], pairs)
        heads = x if x.ndim == 4 else split_heads("the input", x, self.heads)
        require_shape("position_ids", ids, 3, len(x), heads.shape[2])
        streams = self._streams()[None, None, None]
        cos, sin = (
            widened(np.take_along_axis(table, streams, 0)[0]) * self.scale
            for table in angles_at(ids, cos, sin)
        )
        y = rotated(heads, cos, sin, interleaved=self.interleaved)
        return y if x.ndim == 4 else merge_heads(y)

    def _streams(self) -> Array:
        """Which of the three positions each pair of features follows."""
        if not self.takes_turns:
            return np.repeat(np.arange(3), self.sections)
        streams = np.zeros(sum(self.sections), np.intp)
        for stream in (1, 2):
            streams[stream : 3 * self.sections[stream] : 3] = stream
        return streams
