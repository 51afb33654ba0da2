"""Rotary position embeddings."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.nn.attention.core import merge_heads, split_heads
from tenserve_engine.ops.nn.operands import require_axes, require_shape, require_within
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.rules import like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import require_broadcast_to
from tenserve_engine.ops.tensor.precision import widened


def angles_at(positions: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    require_axes("cos_cache", cos, 2)
    require_shape("sin_cache", sin, *cos.shape)
    require_within("the position", positions, 0, len(cos) - 1)
    return cos[positions], sin[positions]


def rotated(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Rotates the first features of [batch, head, token, feature] by [batch, token, pair]."""
    require_axes("cos_cache", cos, 3)
    require_shape("sin_cache", sin, *cos.shape)
    pairs = cos.shape[2]
    require_broadcast_to(cos, (len(x), x.shape[2], pairs), "cos_cache, at these positions,")
    if 2 * pairs > x.shape[3]:
        raise OperatorError(f"it cannot rotate {2 * pairs} features of a head of {x.shape[3]}")
    step, partner = (2, 1) if interleaved else (1, pairs)
    first, second = (np.s_[..., start : start + pairs * step : step] for start in (0, partner))
    wide, cos, sin = widened(x), widened(cos)[:, None], widened(sin)[:, None]
    y = wide.copy("K")
    y[first] = wide[first] * cos - wide[second] * sin
    y[second] = wide[first] * sin + wide[second] * cos
    return y.astype(x.dtype, copy=False)


def _rotary_rows(site: Site, position: int, axis: int) -> int | None:
    batched = (0, 3) if site.has(3) else (0, 1, 2)
    return 0 if position in batched and axis == 0 else None


@op("RotaryEmbedding", since=23, shape=like_input, rows=_rotary_rows)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    require_axes("the input", x, 3, 4)
    heads = x if x.ndim == 4 else split_heads("the input", x, num_heads)
    if positions is not None:
        require_axes("position_ids", positions, 2)
        cos, sin = angles_at(positions, cos, sin)
    require_shape("cos_cache", cos, *cos.shape[:-1], (rotary_embedding_dim or heads.shape[3]) // 2)
    y = rotated(heads, cos, sin, interleaved=bool(interleaved))
    return y if x.ndim == 4 else merge_heads(y)
