"""BERT's embedding layer: three look-ups, summed and normalized."""

from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops.batch_rules import batch_first
from tenserve_engine.ops.nn.normalization import layer_normalization
from tenserve_engine.ops.nn.quantized.linear import dequantize_linear
from tenserve_engine.ops.registry import MICROSOFT, PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_broadcast_to,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened


class _Table(NamedTuple):
    entries: Array
    scale: Array | None = None
    zero_point: Array | None = None

    def look_up(self, name: str, ids: Array, width: int) -> Array:
        require_shape(f"the table for {name}", self.entries, *self.entries.shape[:1], width)
        require_within(name, ids, 0, len(self.entries) - 1)
        if self.scale is None:
            return widened(self.entries[ids])
        return dequantize_linear(self.entries[ids], self.scale, self.zero_point)


def _summed(
    ids: Array,
    words: _Table,
    position_ids: Array | None,
    positions: _Table,
    segment_ids: Array | None,
    segments: _Table | None,
) -> Array:
    require_rank("input_ids", ids, 2)
    require_rank("the table for input_ids", words.entries, 2)
    width = words.entries.shape[1]
    position_ids = np.arange(ids.shape[1]) if position_ids is None else position_ids
    require_broadcast_to(position_ids, ids.shape, "position_ids")
    total = words.look_up("input_ids", ids, width)
    total += positions.look_up("position_ids", position_ids, width)
    if segment_ids is not None and segments is not None:
        require_shape("segment_ids", segment_ids, *ids.shape)
        total += segments.look_up("segment_ids", segment_ids, width)
    return total


def _lengths(ids: Array, mask: Array | None) -> Array:
    if mask is None:
        return np.zeros(len(ids), np.int32)
    require_shape("the mask", mask, *ids.shape)
    return np.asarray((mask == 1).sum(1, np.int32))


def _embedding_shapes(site: Site) -> list[PartialShape | None]:
    shape = (*site.shape(0), site.shape(2)[1])
    return [shape, shape[:1], shape]


@op(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    shape=_embedding_shapes,
    dtype=lambda site: [site.dtype(2), dtypes.INT32, site.dtype(2)],
    rows=batch_first(0, 1, 7, 8),
    looks_up=True,
)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    """`mask_index_type` only says whether the second output is used."""
    by_segment = None if segments is None else _Table(segments)
    total = _summed(ids, _Table(words), position_ids, _Table(positions), segment_ids, by_segment)
    (y,) = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return (
        y.astype(words.dtype, copy=False),
        _lengths(ids, mask),
        total.astype(words.dtype, copy=False),
    )


@op(
    "QEmbedLayerNormalization",
    domain=MICROSOFT,
    shape=_embedding_shapes,
    dtype=lambda site: [dtypes.FLOAT32, dtypes.INT32],
    rows=batch_first(0, 1, 7),
    looks_up=True,
)
def quantized_embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    word_scale: Array,
    position_scale: Array,
    segment_scale: Array | None,
    gamma_scale: Array,
    beta_scale: Array,
    word_zero: Array,
    position_zero: Array,
    segment_zero: Array | None,
    gamma_zero: Array,
    beta_zero: Array,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array]:
    by_word = _Table(words, word_scale, word_zero)
    by_position = _Table(positions, position_scale, position_zero)
    by_segment = None if segments is None else _Table(segments, segment_scale, segment_zero)
    (y,) = layer_normalization(
        _summed(ids, by_word, None, by_position, segment_ids, by_segment),
        dequantize_linear(gamma, gamma_scale, gamma_zero),
        dequantize_linear(beta, beta_scale, beta_zero),
        epsilon=epsilon,
    )
    return y, _lengths(ids, mask)
