"""Rotary position embeddings."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.nn.attention.core import merge_heads, split_heads
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_broadcast_to,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened


def angles_at(positions: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    require_rank("cos_cache", cos, 2)
    require_shape("sin_cache", sin, *cos.shape)
    require_within("the position", positions, 0, len(cos) - 1)
    return cos[positions], sin[positions]


def _require_angles(x: Array, cos: Array, sin: Array) -> None:
    require_rank("cos_cache", cos, 3)
    require_shape("sin_cache", sin, *cos.shape)
    pairs = cos.shape[2]
    require_broadcast_to(cos, (len(x), x.shape[2], pairs), "cos_cache, at these positions,")
    if 2 * pairs > x.shape[3]:
        raise OperatorError(f"it cannot rotate {2 * pairs} features of a head of {x.shape[3]}")


def rotated(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Rotates the first features of [batch, head, token, feature] by [batch, token, pair]."""
    _require_angles(x, cos, sin)
    pairs = cos.shape[2]
    step, partner = (2, 1) if interleaved else (1, pairs)
    first, second = (np.s_[..., start : start + pairs * step : step] for start in (0, partner))
    wide, cos, sin = widened(x), widened(cos)[:, None], widened(sin)[:, None]
    y = wide.copy("K")
    y[first] = wide[first] * cos - wide[second] * sin
    y[second] = wide[first] * sin + wide[second] * cos
    return y.astype(x.dtype, copy=False)


class Rotary(ABC):
    """What the standard's operator and ONNX Runtime's share."""

    def __init__(self, interleaved: int, num_heads: int, rotary_embedding_dim: int) -> None:
        self.interleaved = bool(interleaved)
        self._heads, self._rotated = num_heads, rotary_embedding_dim

    def operands(self, x: Array, *others: Any) -> tuple[Array, Array, Array]:
        """The arguments of `rotated`, checked. Only the elements of tables and ids are read."""
        require_rank("the input", x, 3, 4)
        heads, cos, sin = self._arrange(x, *others)
        _require_angles(heads, cos, sin)
        return heads, cos, sin

    @abstractmethod
    def _arrange(self, x: Array, *others: Any) -> tuple[Array, Array, Array]: ...

    def _rotate(self, x: Array, *others: Array | None) -> Array:
        y = rotated(*self.operands(x, *others), interleaved=self.interleaved)
        return y if x.ndim == 4 else merge_heads(y)


def _rotary_rows(site: Site, position: int, axis: int) -> int | None:
    if position not in ((0, 3) if site.has(3) else (0, 1, 2)):
        return None
    tokens = site.rank(0) - 2
    return {0: 0, tokens if position == 0 else 1: tokens}.get(axis)


@op("RotaryEmbedding", since=23, shape=like_input, rows=_rotary_rows, looks_up=True)
class RotaryEmbedding(Rotary):
    def __init__(
        self, *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0
    ) -> None:
        super().__init__(interleaved, num_heads, rotary_embedding_dim)

    def __call__(
        self, x: Array, cos: Array, sin: Array, positions: Array | None = None, /
    ) -> Array:
        return self._rotate(x, cos, sin, positions)

    def _arrange(self, x: Array, *others: Any) -> tuple[Array, Array, Array]:
        cos, sin = others[:2]
        positions = others[2] if len(others) > 2 else None
        heads = x if x.ndim == 4 else split_heads("the input", x, self._heads)
        if positions is not None:
            require_rank("position_ids", positions, 2)
            cos, sin = angles_at(positions, cos, sin)
        require_shape("cos_cache", cos, *cos.shape[:-1], (self._rotated or heads.shape[3]) // 2)
        return heads, cos, sin
