"""The attention and rotary embedding that exported language models use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Node, dims
from tenserve_engine.ops import budget
from tenserve_engine.ops.nn.attention.core import (
    Band,
    Stage,
    as_bias,
    attend,
    first_keys,
    is_empty_cache,
    merge_heads,
    require_matching_heads,
    split_heads,
)
from tenserve_engine.ops.nn.attention.rotary import Rotary, angles_at, rotated
from tenserve_engine.ops.nn.normalization import rms_normalization
from tenserve_engine.ops.registry import MICROSOFT, PartialShape, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.site import Site, Unknown
from tenserve_engine.ops.tensor.operands import (
    integer,
    positive,
    require_choice,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened


def _positions(ids: Array, batch: int, tokens: int) -> Array:
    """A single id is the position of the first token."""
    if ids.size == 1:
        return ids.reshape(1, 1) + np.arange(tokens)
    require_shape("position_ids", ids, 1 if len(ids) == 1 else batch, tokens)
    return ids


def _rotary_rows(site: Site, position: int, axis: int) -> int | None:
    per_token = position == 1 and site.rank(1) == 2
    return 0 if axis == 0 and (position == 0 or per_token) else None


@op(
    "RotaryEmbedding",
    domain=MICROSOFT,
    shape=like_input,
    dtype=input_dtype,
    rows=_rotary_rows,
    looks_up=True,
)
class RotaryEmbedding(Rotary):
    """ONNX Runtime gives `scale` and `is_packed_batching` no effect on the result."""

    def __init__(
        self,
        *,
        interleaved: int = 0,
        is_packed_batching: int = 0,
        num_heads: int = 0,
        rotary_embedding_dim: int = 0,
        scale: float = 1.0,
    ) -> None:
        super().__init__(interleaved, num_heads, rotary_embedding_dim)

    def __call__(self, x: Array, ids: Array, cos: Array, sin: Array, /) -> Array:
        return self._rotate(x, ids, cos, sin)

    def _arrange(self, x: Array, *others: Any) -> tuple[Array, Array, Array]:
        ids, cos, sin = others
        require_rank("cos_cache", cos, 2)
        heads = x
        if x.ndim == 3:
            by_cache = not self._rotated or not self._heads
            count = x.shape[2] // max(1, 2 * cos.shape[1]) if by_cache else self._heads
            heads = split_heads("the input", x, count)
        pairs = (self._rotated or heads.shape[3]) // 2
        if pairs < cos.shape[1] == heads.shape[3] // 2:
            # ONNX Runtime reads a cache as wide as the head in rows of the rotated width.
            cos, sin = (t.reshape(-1)[: len(t) * pairs].reshape(-1, pairs) for t in (cos, sin))
        require_shape("cos_cache", cos, len(cos), pairs)
        return heads, *angles_at(_positions(ids, len(x), heads.shape[2]), cos, sin)


def _grouped_shapes(site: Site) -> list[PartialShape | None]:
    batch, tokens, features = site.shape(0)
    heads, shared = site["num_heads"], site["kv_num_heads"]
    width = features // (heads if site.has(1) else heads + 2 * shared)
    try:
        (total,) = site.dims(6)
        capacity = dims.maximum(total, site.shape(3)[2]) if site.has(3) else total
    except Unknown:
        total = dims.unknown()
        capacity = dims.unknown()
    if site["sliding_window_cache"]:
        capacity = site.shape(3)[2]
    present = (batch, shared, capacity, width)
    return [(batch, tokens, heads * width), present, present, (batch, heads, tokens, total)]


def _grouped_rows(site: Site, position: int, axis: int) -> int | None:
    # Of a prompt's position ids, only the first sequence's first is read.
    batched = position in (0, 1, 2, 3, 4, 5, 16) or (position == 10 and site.rank(10) == 4)
    return 0 if batched and axis == 0 and not site.has(9) else None


def _present(past: Array | None, new: Array, starts: Array, total: int) -> Array:
    """Each sequence's cached entries, then its new ones, then zeros."""
    batch, heads, count, width = new.shape
    if past is None or is_empty_cache(past):
        past = new[:, :, :0]
    require_rank("the past", past, 4)
    require_shape("the past", past, batch, heads, past.shape[2], width)
    if past.dtype != new.dtype:
        raise OperatorError(f"the past is {past.dtype}; it must be {new.dtype}, as the query is")
    if starts.max(initial=0) > past.shape[2]:
        raise OperatorError(
            f"seqlens_k counts {starts.max()} earlier tokens, but the past holds {past.shape[2]}"
        )
    capacity = max(total, past.shape[2])
    budget.reserve(batch * heads * capacity * width * new.itemsize)
    present = np.zeros((batch, heads, capacity, width), new.dtype)
    for row, start in enumerate(starts.tolist()):
        present[row, :, :start] = past[row, :, :start]
        present[row, :, start : start + count] = new[row, :, : capacity - start]
    return present


def _evicted(lengths: Array, capacity: int, window: int) -> Array:
    """How many of each sequence's first tokens a sliding cache has dropped, many at a time."""
    at_once = capacity - window + 1
    dropped: Array = -(-np.maximum(lengths - capacity, 0) // at_once) * at_once
    return dropped


def _slice_each_row(x: Array, starts: Array, count: int, axis: int) -> Array:
    """`count` entries along an axis from each sequence's start. Past the end, the last repeats."""
    indices = np.minimum(starts[:, None] + np.arange(count), x.shape[axis] - 1)
    others = [other for other in range(1, 4) if other != axis]
    return np.take_along_axis(x, np.expand_dims(indices, others), axis)


def _check_rotary_caches(node: Node) -> None:
    if node.attributes.get("do_rotary") and None in (node.input(7), node.input(8)):
        raise OperatorError("do_rotary needs cos_cache and sin_cache")


@op(
    "GroupQueryAttention",
    domain=MICROSOFT,
    shape=_grouped_shapes,
    dtype=input_dtype,
    rows=_grouped_rows,
    check=_check_rotary_caches,
    looks_up=True,
)
class GroupQueryAttention:
    def __init__(
        self,
        *,
        kv_num_heads: int,
        num_heads: int,
        causal: int = 1,
        do_rotary: int = 0,
        k_norm_epsilon: float = 0.0,
        k_quant_type: str = "NONE",
        kv_cache_bit_width: int = 0,
        local_window_size: int = -1,
        q_norm_epsilon: float = 0.0,
        qk_norm_epsilon: float = 1e-6,
        qk_output: int = 0,
        rotary_interleaved: int = 0,
        scale: float = 0.0,
        sliding_window_cache: int = 0,
        smooth_softmax: int = -1,
        softcap: float = 0.0,
        v_quant_type: str = "NONE",
    ) -> None:
        if k_quant_type != "NONE" or v_quant_type != "NONE":
            raise OperatorError(
                "a quantized key-value cache is not supported; export the model with a plain one"
            )
        if sliding_window_cache and (local_window_size < 1 or qk_output):
            raise OperatorError(
                "a sliding key-value cache is not supported without local_window_size, "
                "or with qk_output"
            )
        if local_window_size != -1 and (local_window_size < 1 or not causal):
            raise OperatorError(
                f"local_window_size is {local_window_size}; use -1 or, if causal, at least 1"
            )
        require_choice("qk_output", qk_output, (0, 1, 2))
        self.heads = positive("num_heads", num_heads)
        self.shared = positive("kv_num_heads", kv_num_heads)
        self.causal, self.behind = bool(causal), max(local_window_size - 1, -1)
        self.slides = bool(sliding_window_cache)
        self.rotates, self.interleaved = bool(do_rotary), bool(rotary_interleaved)
        self.epsilons = q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon
        self.scale, self.softcap = scale, softcap
        self.sinks = np.zeros(num_heads, np.float32) if smooth_softmax == 1 else None
        self.observe = (None, Stage.MASKED, Stage.NORMALIZED)[qk_output]

    @property
    def is_plain(self) -> bool:
        """Whether it is causal attention and nothing more."""
        adjusts = self.softcap or self.sinks is not None or self.behind >= 0
        return self.causal and not adjusts and self.heads % self.shared == 0

    def __call__(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        past_key: Array | None,
        past_value: Array | None,
        last_indices: Array,
        total_length: Array,
        cos: Array | None = None,
        sin: Array | None = None,
        ids: Array | None = None,
        bias: Array | None = None,
        sinks: Array | None = None,
        key_scale: Array | None = None,
        value_scale: Array | None = None,
        query_norm: Array | None = None,
        key_norm: Array | None = None,
        query_lengths: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        """The two scales have a meaning only with a quantized cache."""
        query, key, value = self.in_heads(query, key, value)
        batch, _, tokens, _ = query.shape
        total = integer(total_length, "total_sequence_length")
        if total < tokens:
            raise OperatorError(f"total_sequence_length is {total}, with {tokens} new tokens")
        require_shape("seqlens_k", last_indices.ravel(), batch)
        require_within("seqlens_k", last_indices, 0, total - 1)
        lengths = last_indices.ravel().astype(np.int64) + 1
        if query_lengths is not None:
            require_shape("query_seqlens", query_lengths, batch)
            require_within("query_seqlens", query_lengths, 0, tokens)
        offsets = np.maximum(lengths - (tokens if query_lengths is None else query_lengths), 0)
        if query_norm is not None:
            (query,) = rms_normalization(query, query_norm, epsilon=self.epsilons[0])
        if key_norm is not None:
            (key,) = rms_normalization(key, key_norm, epsilon=self.epsilons[1])
        if self.rotates:
            assert cos is not None and sin is not None
            positions = offsets[:, None] + np.arange(tokens)
            if ids is not None:
                is_prompt = total == tokens and query_lengths is None
                positions = _positions(ids.ravel()[:1] if is_prompt else ids, batch, tokens)
            cos, sin = angles_at(positions, cos, sin)
            query = rotated(query, cos, sin, interleaved=self.interleaved)
            key = rotated(key, cos, sin, interleaved=self.interleaved) if key.size else key
        starts = offsets if key.shape[2] else lengths
        if bias is not None:
            require_rank("attention_bias", bias, 2, 3, 4)
        biases = [] if bias is None else [bias[..., :tokens, :total]]
        if self.slides:
            # From here on, places count from the first token that the past still holds.
            capacity = self._sliding_capacity(past_key)
            gone, going = (_evicted(n, capacity, self.behind + 1) for n in (starts, lengths))
            starts, offsets, lengths = starts - gone, offsets - gone, lengths - gone
            total = int(offsets.max(initial=0)) + tokens
            biases = [_slice_each_row(b[(None,) * (4 - b.ndim)], gone, total, 3) for b in biases]
        key = _present(past_key, key, starts, total)
        value = _present(past_value, value, starts, total)
        if lengths.min(initial=total) < total:
            biases.append(as_bias(first_keys(lengths, total)))
        if sinks is not None:
            require_shape("head_sink", sinks, self.heads)
        y, scores = attend(
            query,
            key[:, :, :total],
            value[:, :, :total],
            biases,
            scale=self.scale,
            softcap=self.softcap,
            band=Band(offsets, self.behind)
            if self.causal and (tokens > 1 or self.behind >= 0)
            else None,
            sinks=self.sinks if sinks is None else widened(sinks),
            observe=self.observe,
        )
        scores[scores == -np.inf] = 0
        if self.slides:
            key, value = (_slice_each_row(x, going - gone, capacity, 2) for x in (key, value))
        return merge_heads(y), key, value, scores

    def _sliding_capacity(self, past: Array | None) -> int:
        if past is None or past.ndim != 4 or past.shape[2] <= self.behind:
            raise OperatorError(
                f"with sliding_window_cache, the past must have room for {self.behind + 1} tokens"
            )
        return int(past.shape[2])

    def in_heads(self, query: Array, key: Array | None, value: Array | None) -> Sequence[Array]:
        if key is None or value is None:
            packed = split_heads("the packed query", query, self.heads + 2 * self.shared)
            keys = slice(self.heads, self.heads + self.shared)
            return packed[:, : keys.start], packed[:, keys], packed[:, keys.stop :]
        # Layers that read another layer's cache bring no keys of their own.
        if key.shape[1:2] != (0,):
            require_shape("the key", key, *query.shape[:2], *key.shape[-1:])
        query = split_heads("the query", query, self.heads)
        key = split_heads("the key", key, self.shared)
        value = split_heads("the value", value, self.shared)
        require_matching_heads(query, key, value)
        return query, key, value
