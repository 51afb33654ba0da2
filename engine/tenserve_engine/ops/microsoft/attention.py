"""Attention as ONNX Runtime's transformer optimizer writes it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.microsoft.quantized_products import matmul_integer_to_float
from tenserve_engine.ops.nn.attention.core import (
    Band,
    Stage,
    after_past,
    as_bias,
    attend,
    first_keys,
    merge_heads,
    split_heads,
)
from tenserve_engine.ops.nn.attention.standard import in_heads
from tenserve_engine.ops.registry import MICROSOFT, PartialShape, RowsRule, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    integer,
    positive,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.products import matmul

_PENALTY = -10000.0


def allowed_keys(mask: Array, batch: int, tokens: int, keys: int) -> Array:
    """Any of the forms of a padding mask, as [batch, 1, token or 1, key]."""
    if mask.shape in ((batch,), (3 * batch + 2,)):
        return first_keys(mask[:batch], keys)
    if mask.shape == (2 * batch,):
        return first_keys(mask[:batch], keys) & ~first_keys(mask[batch:], keys)
    if mask.shape in ((batch, keys), (batch, 1), (1, 1)):
        return mask[:, None, None] > 0
    if mask.shape == (batch, tokens, keys):
        return mask[:, None] > 0
    if mask.ndim == 4 and mask.shape[:2] == (batch, 1) and mask.shape[2] == mask.shape[3] >= keys:
        return mask[:, :, keys - tokens : keys, :keys] > 0
    raise OperatorError(
        f"the mask has shape {list(mask.shape)}; it must be [{batch}], [{2 * batch}], "
        f"[{batch}, {keys}] or [{batch}, {tokens}, {keys}]"
    )


class _MaskedAttention:
    def __init__(
        self,
        *,
        num_heads: int,
        mask_filter_value: float = _PENALTY,
        scale: float = 0.0,
        unidirectional: int = 0,
        output_count: int = 1,
    ) -> None:
        self.heads = positive("num_heads", num_heads)
        self.penalty, self.scale = mask_filter_value, scale
        self.causal = bool(unidirectional)
        self.output_count = output_count

    def _attend(
        self,
        heads: Sequence[Array],
        past: Sequence[Array | None],
        mask: Array | None,
        bias: Array | None,
    ) -> tuple[Array, Array, Array, Array]:
        query, new_key, new_value = heads
        key, value = after_past(new_key, new_value, *past)
        batch, _, tokens, _ = query.shape
        biases = [] if bias is None else [bias]
        if mask is not None:
            biases.append(as_bias(allowed_keys(mask, batch, tokens, key.shape[2]), self.penalty))
        band = Band(key.shape[2] - new_key.shape[2]) if self.causal and tokens > 1 else None
        observe = Stage.MASKED if self.output_count > 3 else None
        y, scores = attend(query, key, value, biases, scale=self.scale, band=band, observe=observe)
        return merge_heads(y), key, value, scores


def _masked_rows(batch_axes: Mapping[int, int], *, mask: int, outputs: Ints) -> RowsRule:
    def rule(site: Site, position: int, axis: int) -> Ints | None:
        # A vector of any other length is read in a way that depends on the size of the batch.
        if site.has(mask) and site.rank(mask) == 1 and site.shape(mask) != site.shape(0)[:1]:
            return None
        # Only a bias with four axes has a batch axis, and beams (input 9) read each other's rows.
        if (position == 5 and site.rank(5) != 4) or site.has(9):
            return None
        kept = axis == (0 if position == mask else batch_axes.get(position))
        return outputs[: len(site.node.outputs)] if kept else None

    return rule


def _projected_shapes(site: Site, past: int = 4) -> list[PartialShape | None]:
    batch, tokens, _ = site.shape(0)
    widths = site.attributes.get("qkv_hidden_sizes") or (site.shape(1)[1] // 3,) * 3
    keys = tokens + site.shape(past)[3] if site.has(past) else tokens
    heads = site["num_heads"]
    return [(batch, tokens, widths[2]), (2, batch, heads, keys, widths[1] // heads)]


class _ProjectedAttention(_MaskedAttention):
    def __init__(
        self,
        *,
        num_heads: int,
        do_rotary: int = 0,
        mask_filter_value: float = _PENALTY,
        past_present_share_buffer: int = 0,
        qkv_hidden_sizes: Ints = (),
        rotary_embedding_dim: int = 0,
        scale: float = 0.0,
        unidirectional: int = 0,
        output_count: int = 1,
    ) -> None:
        super().__init__(
            num_heads=num_heads,
            mask_filter_value=mask_filter_value,
            scale=scale,
            unidirectional=unidirectional,
            output_count=output_count,
        )
        if do_rotary or past_present_share_buffer:
            raise OperatorError(
                "do_rotary and past_present_share_buffer are for ONNX Runtime's GPU kernels; "
                "optimize the model for the CPU"
            )
        self.widths = qkv_hidden_sizes

    def _attend_to_projection(
        self, projected: Array, mask: Array | None, past: Array | None, bias: Array | None
    ) -> tuple[Array, ...]:
        require_rank("the input", projected, 3)
        widths = self.widths or (projected.shape[2] // 3,) * 3
        if len(widths) != 3 or min(widths) < 1 or sum(widths) != projected.shape[2]:
            raise OperatorError(
                f"the weight's {projected.shape[2]} columns do not split into a query, key and "
                f"value of sizes {list(widths)}"
            )
        parts = np.split(projected, [widths[0], widths[0] + widths[1]], 2)
        heads = [split_heads("the projection", part, self.heads) for part in parts]
        if past is not None:
            require_shape("the past", past, 2, *past.shape[1:])
        y, key, value, _ = self._attend(
            heads, (None, None) if past is None else tuple(past), mask, bias
        )
        return (y, np.stack((key, value))) if self.output_count > 1 else (y,)


@op(
    "Attention",
    domain=MICROSOFT,
    shape=_projected_shapes,
    dtype=input_dtype,
    rows=_masked_rows({0: 0, 4: 1, 5: 0}, mask=3, outputs=(0, 1)),
)
class Attention(_ProjectedAttention):
    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        past: Array | None = None,
        attention_bias: Array | None = None,
        past_length: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        """`past_length` has a meaning only with a shared buffer."""
        require_rank("the weight", weight, 2)
        projected = matmul(widened(x), widened(weight))
        if bias is not None:
            require_shape("the bias", bias, weight.shape[1])
            projected += widened(bias)
        results = self._attend_to_projection(projected, mask, past, attention_bias)
        return tuple(result.astype(x.dtype, copy=False) for result in results)


@op(
    "QAttention",
    domain=MICROSOFT,
    shape=partial(_projected_shapes, past=8),
    dtype=lambda site: site.dtype(2),
)
class QAttention(_ProjectedAttention):
    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        x_scale: Array,
        w_scale: Array,
        mask: Array | None = None,
        x_zero: Array | None = None,
        w_zero: Array | None = None,
        past: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        projected = matmul_integer_to_float(x, weight, x_scale, w_scale, x_zero, w_zero, bias)
        return self._attend_to_projection(projected, mask, past, None)


def _multi_head_shapes(site: Site) -> list[PartialShape | None]:
    heads = site["num_heads"]
    batch, tokens = site.shape(0)[:2]
    if site.has(2):
        _, _, keys, width = in_heads(site.shape(1), heads)
        depth = in_heads(site.shape(2), heads)[3]
    else:
        _, keys, _, _, width = site.shape(1 if site.has(1) else 0)
        depth = width
    keys = keys + site.shape(6)[2] if site.has(6) else keys
    if site.has(6) and site.has(8):
        return [(batch, tokens, heads * depth), site.shape(6), site.shape(7), None]
    return [
        (batch, tokens, heads * depth),
        (batch, heads, keys, width),
        (batch, heads, keys, depth),
        (batch, heads, tokens, keys),
    ]


def _along_beams(past: Array, sources: Array | None) -> Array:
    """Each beam's own past. `sources` says, as [batch, beam, token], which beam holds a token."""
    if sources is None:
        return past
    require_rank("cache_indirection", sources, 3)
    batch, beams, tokens = sources.shape
    if batch * beams != len(past) or tokens < past.shape[2]:
        raise OperatorError(
            f"cache_indirection has shape {list(sources.shape)}, "
            f"but the past has {len(past)} beams in all and {past.shape[2]} tokens"
        )
    sources = sources[:, :, : past.shape[2]]
    require_within("cache_indirection", sources, 0, beams - 1)
    rows = sources + beams * np.arange(batch)[:, None, None]
    return np.take_along_axis(past, rows.reshape(len(past), 1, past.shape[2], 1), 0)


@op(
    "MultiHeadAttention",
    domain=MICROSOFT,
    shape=_multi_head_shapes,
    dtype=input_dtype,
    rows=_masked_rows(dict.fromkeys((0, 1, 2, 5, 6, 7), 0), mask=4, outputs=(0, 0, 0, 0)),
)
class MultiHeadAttention(_MaskedAttention):
    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
        attention_bias: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        past_length: Array | None = None,
        cache_indirection: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        """With `past_length`, the past is a buffer of which only that much is filled."""
        heads = self._heads(query, key, value)
        if bias is not None:
            widths = [self.heads * x.shape[3] for x in heads]
            require_shape("the bias", bias, sum(widths))
            parts = np.split(bias, [widths[0], widths[0] + widths[1]])
            # Keys and values that arrive split into heads come from a cache, with their bias in.
            biased = 1 if key is not None and key.ndim == 4 else 3
            for index in range(biased):
                heads[index] = heads[index] + parts[index].reshape(self.heads, 1, -1)
        if past_length is None or past_key is None or past_value is None:
            return self._attend(heads, (past_key, past_value), mask, attention_bias)
        buffers, start = (past_key, past_value), integer(past_length, "past_sequence_length")
        stop = start + heads[1].shape[2]
        for buffer in buffers:
            require_rank("the past", buffer, 4)
            if start < 0 or stop > buffer.shape[2]:
                raise OperatorError(
                    f"past_sequence_length is {start} with {stop - start} new tokens, "
                    f"but the past has room for {buffer.shape[2]}"
                )
        past = [_along_beams(buffer[:, :, :start], cache_indirection) for buffer in buffers]
        if attention_bias is not None:
            attention_bias = attention_bias[..., :stop]
        y, _, _, scores = self._attend(heads, past, mask, attention_bias)
        presents = [buffer.copy() for buffer in buffers]
        for present, new in zip(presents, heads[1:], strict=True):
            present[:, :, start:stop] = new
        return y, *presents, scores

    def _heads(self, query: Array, key: Array | None, value: Array | None) -> list[Array]:
        if key is None:
            return self._unpacked("the packed query, key and value", query, 3)
        queries = split_heads("the query", query, self.heads)
        if value is None:
            return [queries, *self._unpacked("the packed key and value", key, 2)]
        if key.ndim == 4:
            require_shape("the key", key, len(key), self.heads, *key.shape[2:])
            require_rank("the value", value, 4)
            return [queries, key, value]
        return [
            queries,
            split_heads("the key", key, self.heads),
            split_heads("the value", value, self.heads),
        ]

    def _unpacked(self, name: str, packed: Array, count: int) -> list[Array]:
        require_shape(name, packed, *packed.shape[:2], self.heads, count, *packed.shape[-1:])
        return list(packed.transpose(3, 0, 2, 1, 4))
