"""Attention and normalization, each as one operator."""

import math

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.dtypes import BOOL, FLOAT32
from tenserve_engine.ops.batch_rules import broadcasting, leading_axes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.microsoft.attention import allowed_keys
from tenserve_engine.ops.nn.attention.core import as_bias
from tenserve_engine.ops.nn.softmax import softmax
from tenserve_engine.ops.registry import FUSED, PartialShape, op
from tenserve_engine.ops.shape_rules import broadcast_shapes, input_dtype, like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.arithmetic import add
from tenserve_engine.ops.tensor.products import matmul


def _attention_shape(site: Site) -> Shape:
    stacks = [site.shape(p)[:-2] for p in site.given if site["group"] == 1 or p in (0, 3)]
    rows = broadcast_shapes(site.shape(0)[-2:-1], site.shape(3)[-2:-1] if site.has(3) else ())
    return (*broadcast_shapes(*stacks), *rows, site.shape(2)[-1])


def _attention_rows(site: Site, position: int, axis: int) -> int | None:
    """The first axis of the stack of matrices, where it is not that of grouped heads."""
    stacked = len(site.output_shape()) - (2 if site["group"] == 1 else 3)
    return 0 if stacked > 0 and broadcasting(site, position, axis) == 0 else None


@op("Attention", domain=FUSED, shape=_attention_shape, dtype=input_dtype, rows=_attention_rows)
def attention(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None = None,
    /,
    *,
    scale: float,
    zero_undefined: bool = False,
    hiding: float = -math.inf,
    causal: bool = False,
    group: int = 1,
) -> Array:
    """`softmax(query @ keys * scale + mask) @ values`, with `keys` already transposed.

    Each head of `keys` and `values` serves `group` heads of `query`. A `causal` query sees no
    later key, the last query being level with the last key. Where the mask is below `hiding` it
    replaces the score, even a NaN.
    """
    if group > 1:
        keys, values = keys.repeat(group, -3), values.repeat(group, -3)
    reserve(2 * query[..., :1].nbytes * keys.shape[-1])
    scores = matmul(query, keys)
    scores *= np.float32(scale)
    if mask is not None:
        scores = add(scores, mask)
        if hiding > -math.inf:
            np.copyto(scores, mask, where=mask < hiding)
    if causal:
        rows, columns = scores.shape[-2:]
        scores[..., ~np.tri(rows, columns, columns - rows, bool)] = -np.inf
    weights = softmax(scores)
    if zero_undefined:
        weights[np.isnan(weights)] = 0
    return matmul(weights, values)


def _mask_bias_shapes(site: Site) -> list[PartialShape | None]:
    rows = site.shape(0)[:-1]
    return [(*rows, site.dims(1)[0]), (*rows, 1)]


@op("MaskBias", domain=FUSED, shape=_mask_bias_shapes, dtype=lambda _: FLOAT32)
def mask_bias(mask: Array, keys: Array, /) -> tuple[Array, Array]:
    """The mask of the standard's Attention as a term of the scores, and a factor of the result.

    Keys past its end are hidden. A query that sees no key has a term of 0 and a factor of 0.
    """
    *rows, covered = mask.shape
    if covered > keys.item():
        raise OperatorError(f"the mask has shape {list(mask.shape)}, but there are {keys[0]} keys")
    bias = np.full((*rows, keys.item()), -np.inf, np.float32)
    bias[..., :covered] = as_bias(mask) if mask.dtype == BOOL else mask
    sighted = (bias != -np.inf).any(-1, keepdims=True)
    np.copyto(bias, 0, where=~sighted)
    return bias, sighted.astype(np.float32)


def _padding_bias_shape(site: Site) -> Shape:
    batch, tokens, keys = site.dims(1)
    return batch, 1, tokens if site.rank(0) > 2 else 1, keys


@op("PaddingBias", domain=FUSED, shape=_padding_bias_shape, dtype=lambda _: FLOAT32)
def padding_bias(mask: Array, sizes: Array, /, *, penalty: float) -> Array:
    """Any of ONNX Runtime's masks as a term of the scores. `sizes` is batch, tokens and keys."""
    batch, tokens, keys = sizes.tolist()
    bias = as_bias(allowed_keys(mask, batch, tokens, keys), penalty)
    return np.broadcast_to(bias, (batch, 1, bias.shape[2], keys))


@op("Normalize", domain=FUSED, shape=like_input, dtype=input_dtype, rows=leading_axes(0, 1, 2))
def normalize(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    epsilon: float,
    centered: bool,
) -> Array:
    """LayerNorm or, if not `centered`, RMSNorm along the last axis."""
    share = np.float32(1) / np.float32(x.shape[-1])
    if centered:
        x = x - np.add.reduce(x, -1, keepdims=True) * share
    y: Array = x / np.sqrt(np.add.reduce(x * x, -1, keepdims=True) * share + np.float32(epsilon))
    if scale is not None:
        y *= scale
    if bias is not None:
        y += bias
    return y
