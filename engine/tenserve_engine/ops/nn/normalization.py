"""Normalizations. Variances are taken about the mean, so a large offset costs no precision."""

import math
from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Node, dtypes
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.nn.pooling import spatial_sum
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import (
    Positive,
    per_channel,
    require_broadcast_to,
    require_min_rank,
    require_shape,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.strided import is_channels_last

_FLOAT64_CODE = dtypes.to_code(np.dtype(np.float64))


def _stashed(x: Array, stash_type: int) -> Array:
    return x.astype(np.float64, copy=False) if stash_type == _FLOAT64_CODE else widened(x)


def _as_rows(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


def _inverse_rms(x: Array, epsilon: float) -> Array:
    squares = np.vecdot(x, x) if x.strides[-1] == x.itemsize else np.add.reduce(x * x, -1)
    inverse: Array = (squares[..., None] / x.shape[-1] + epsilon) ** -0.5
    return inverse


def _scale_and_shift(y: Array, scale: Array, bias: Array | None = None) -> None:
    require_broadcast_to(scale, y.shape, "the scale")
    y *= widened(scale)
    if bias is not None:
        require_broadcast_to(bias, y.shape, "the bias")
        y += widened(bias)


def _statistic(values: Array, x: Array, axis: int, stash_type: int) -> Array:
    shape = x.shape[:axis] + (1,) * (x.ndim - axis)
    return values.reshape(shape).astype(dtypes.from_code(stash_type), copy=False)


def shapes_with_statistics(site: Site) -> list[PartialShape | None]:
    shape = site.shape(0)
    axis = normalize_axis(site["axis"], len(shape))
    statistic = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistic, statistic]


def _layer_dtypes(site: Site) -> list[DType | None]:
    return [site.dtype(0), *[dtypes.from_code(site["stash_type"])] * 2]


# The standard has it from opset 17, but ONNX Runtime's optimizer writes it into any file.
@op(
    "LayerNormalization",
    shape=shapes_with_statistics,
    dtype=_layer_dtypes,
    rows=batch_rules.before("axis"),
)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    values = _as_rows(_stashed(x, stash_type), axis)
    mean = np.add.reduce(values, -1, keepdims=True) / values.shape[-1]
    y = values - mean
    inverse = _inverse_rms(y, epsilon)
    y *= inverse
    y = y.reshape(x.shape)
    _scale_and_shift(y, scale, bias)
    statistics = (mean, inverse)[: output_count - 1]
    return y.astype(x.dtype, copy=False), *(_statistic(s, x, axis, stash_type) for s in statistics)


@op(
    "SimplifiedLayerNormalization",
    shape=shapes_with_statistics,
    dtype=lambda site: [site.dtype(1), dtypes.from_code(site["stash_type"])],
    rows=batch_rules.before("axis"),
)
@op(
    "RMSNormalization",
    since=23,
    shape=like_input,
    dtype=lambda site: site.dtype(1),
    rows=batch_rules.before("axis"),
)
def rms_normalization(
    x: Array,
    scale: Array,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    values = _as_rows(_stashed(x, stash_type), axis)
    inverse = _inverse_rms(values, epsilon)
    y = (values * inverse).reshape(x.shape)
    _scale_and_shift(y, scale)
    y = y.astype(scale.dtype, copy=False)
    return (y,) if output_count == 1 else (y, _statistic(inverse, x, axis, stash_type))


def _spatial_sum_of_squares(x: Array) -> Array:
    if x.flags.c_contiguous:
        planes = _as_rows(x, 2)
        sums: Array = np.vecdot(planes, planes)
        return sums.reshape(x.shape[:2] + (1,) * (x.ndim - 2))
    if x.ndim < 4:
        return spatial_sum(x * x)
    return spatial_sum(np.einsum("nch...,nch...->nc...", x, x))[:, :, None]


def _along_lines(values: Array, x: Array) -> Array:
    """One value a channel, repeated so that numpy takes a channels-last line as a single run."""
    if x.ndim < 4 or not is_channels_last(x):
        return values
    line = np.empty_like(x, values.dtype, shape=(*values.shape[:-1], x.shape[-1]))
    line[...] = values
    return line


def _normalize_groups(x: Array, scale: Array, bias: Array, groups: int, epsilon: float) -> Array:
    """Works from sums over each channel, so that `x` may be in any memory order."""
    members = x.shape[1] // max(1, groups)
    count = members * math.prod(x.shape[2:])

    def group_mean(sums: Array) -> Array:
        if members != 1:
            totals = np.add.reduce(sums.reshape(len(x), groups, members), 2)
            sums = totals.repeat(members, 1).reshape(sums.shape)
        mean: Array = sums / count
        return mean

    y: Array = x - _along_lines(group_mean(spatial_sum(x)), x)
    deviation = np.sqrt(group_mean(_spatial_sum_of_squares(y)) + epsilon)
    y *= _along_lines(per_channel("the scale", widened(scale), x) / deviation, x)
    y += _along_lines(per_channel("the bias", widened(bias), x)[None], x)
    return y


@op("InstanceNormalization", since=6, shape=like_input, rows=batch_rules.first_axis)
def instance_normalization(
    x: Array, scale: Array, bias: Array, /, *, epsilon: float = 1e-5
) -> Array:
    require_min_rank(x, 2)
    y = _normalize_groups(widened(x), scale, bias, x.shape[1], epsilon)
    return y.astype(x.dtype, copy=False)


def _channels_per_group(x: Array, groups: int) -> int:
    require_min_rank(x, 2)
    if x.shape[1] % groups:
        raise OperatorError(f"{x.shape[1]} channels do not divide into {groups} groups")
    return int(x.shape[1]) // groups


@op("GroupNormalization", since=21, shape=like_input, rows=batch_rules.first_axis)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    /,
    *,
    num_groups: Positive,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    _channels_per_group(x, num_groups)
    y = _normalize_groups(_stashed(x, stash_type), scale, bias, num_groups, epsilon)
    return y.astype(x.dtype, copy=False)


@op("GroupNormalization", since=18, until=20, shape=like_input, rows=batch_rules.first_axis)
def group_normalization_scaled_by_group(
    x: Array, scale: Array, bias: Array, /, *, num_groups: Positive, epsilon: float = 1e-5
) -> Array:
    members = _channels_per_group(x, num_groups)
    require_shape("the scale", scale, num_groups)
    require_shape("the bias", bias, num_groups)
    scale, bias = scale.repeat(members), bias.repeat(members)
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _batch_shapes(site: Site) -> list[PartialShape | None]:
    return [site.shape(0), *[site.shape(3)] * (len(site.node.outputs) - 1)]


def _batch_rows(site: Site, position: int, axis: int) -> int | None:
    trains = site.attributes.get("training_mode") or len(site.node.outputs) > 1
    kept = axis == 0 or (axis > 1 and site.attributes.get("spatial", 1))
    return axis if position == 0 and kept and not trains else None


def _check_batch_outputs(node: Node) -> None:
    if len(node.outputs) > 1 and not node.attributes.get("training_mode"):
        raise OperatorError(
            "only training gives running statistics; export the model for inference"
        )


@op(
    "BatchNormalization",
    since=14,
    shape=_batch_shapes,
    rows=_batch_rows,
    check=_check_batch_outputs,
)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    require_min_rank(x, 1)
    values = widened(x[:, None] if x.ndim == 1 else x)
    center = per_channel("the mean", widened(mean), values)
    spread = per_channel("the variance", widened(variance), values)
    running: list[Array] = []
    if training_mode:
        axes = (0, *range(2, values.ndim))
        center = values.mean(axes, np.float64).astype(values.dtype).reshape(center.shape)
        spread = values.var(axes, np.float64).astype(values.dtype).reshape(spread.shape)
        running = [
            (widened(old) * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
            for old, new in ((mean, center), (variance, spread))
        ]
    factor = per_channel("the scale", widened(scale), values) / np.sqrt(spread + epsilon)
    y = values * factor
    y += per_channel("the bias", widened(bias), values) - center * factor
    return y.reshape(x.shape).astype(x.dtype, copy=False), *running


@op(
    "BatchNormalization",
    since=6,
    until=13,
    shape=_batch_shapes,
    rows=_batch_rows,
    check=_check_batch_outputs,
)
def batch_normalization_for_inference(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    epsilon: float = 1e-5,
    is_test: int = 1,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Array:
    """Before opset 14 it is the number of outputs that asks for training."""
    parameters = [scale, bias, mean, variance]
    values = x
    if not spatial and scale.ndim > 1:
        values, parameters = _as_rows(x, 1), [parameter.ravel() for parameter in parameters]
    (y,) = batch_normalization(values, *parameters, epsilon=epsilon)
    return y.reshape(x.shape)


@op("LpNormalization", shape=like_input, rows=batch_rules.all_but("axis"))
def lp_normalization(x: Array, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    wide = widened(x)
    terms = np.abs(wide) if p == 1 else wide * wide
    norm = np.add.reduce(terms, normalize_axis(axis, x.ndim), keepdims=True) ** (1 / p)
    norm[norm == 0] = np.inf
    return np.divide(wide, norm, out=terms).astype(x.dtype, copy=False)


def _all_but_channels(site: Site, position: int, axis: int) -> int | None:
    return None if axis == 1 else axis


@op("LRN", shape=like_input, rows=_all_but_channels)
def local_response_normalization(
    x: Array, /, *, size: Positive, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    require_min_rank(x, 2)
    wide = widened(x)
    squares = wide * wide
    sums = squares.copy("K")
    for distance in interruptible(range(1, min(size // 2 + 1, x.shape[1]))):
        sums[:, :-distance] += squares[:, distance:]
        if 2 * distance < size:
            sums[:, distance:] += squares[:, :-distance]
    sums *= alpha / size
    sums += bias
    sums **= -beta
    sums *= wide
    return sums.astype(x.dtype, copy=False)


def present_axes(axes: Ints, rank: int) -> Ints:
    """As in ONNX Runtime, axes past the last are left out, so an image's axes suit any rank."""
    present = [axis for axis in axes if axis < rank] or axes or range(rank)
    return tuple(normalize_axis(axis, rank) for axis in present)


def _all_but_axes(site: Site, position: int, axis: int) -> int | None:
    return None if axis in present_axes(site["axes"], site.rank(0)) else axis


@op("MeanVarianceNormalization", since=9, shape=like_input, rows=_all_but_axes)
def mean_variance_normalization(
    x: Array, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    if not x.size:
        return x
    axes = present_axes(axes, x.ndim)
    wide = widened(x)
    y: Array = wide - wide.mean(axes, np.float64, keepdims=True).astype(wide.dtype)
    y /= np.sqrt((y * y).mean(axes, np.float64, keepdims=True)).astype(wide.dtype) + epsilon
    return y.astype(x.dtype, copy=False)
