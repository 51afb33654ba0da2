"""Integer products. numpy's own are slow, so these use float BLAS, wherever every sum is exact."""

import math
from functools import partial

import numpy as np

from tenserve_engine.ir import Array, DType, dims, dtypes
from tenserve_engine.ir.sizes import runs
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.nn.convolution import Convolution, convolved_shape, with_bias
from tenserve_engine.ops.nn.quantized.linear import centered, limits_of, round_to
from tenserve_engine.ops.registry import RowsRule, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_broadcast_to,
    require_min_rank,
    require_shape,
    scalar,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.products import matmul, matmul_shape, product_shape

_LARGEST_EXACT_FLOAT32 = 2**24
_ROUNDING_MARGIN = 1.01


def _reach(dtype: DType, zero_point: Array | None) -> float:
    """The largest magnitude that a value can have once it is centered."""
    low, high = limits_of(dtype)
    if zero_point is None or not zero_point.size:
        return max(-low, high)
    return max(float(zero_point.max()) - low, high - float(zero_point.min()))


def _exact_terms(a: Array, a_zero: Array | None, b: Array, b_zero: Array | None) -> int:
    """How many products float32 can sum without rounding."""
    return int(_LARGEST_EXACT_FLOAT32 // (_reach(a.dtype, a_zero) * _reach(b.dtype, b_zero)))


def for_each_row(name: str, values: Array, a: Array) -> Array:
    if values.size == 1:
        return values.reshape(())
    values = values[:, None] if values.ndim == 1 else values
    require_broadcast_to(values, (*a.shape[:-1], 1), name)
    return values


def for_each_column(name: str, values: Array, b: Array) -> Array:
    if values.size == 1:
        return values.reshape(())
    require_broadcast_to(values, (*b.shape[:-2], 1, *b.shape[-1:]), name)
    return values


def rows_with_one_scale(*per_row: int) -> RowsRule:
    """The left operand's rows, if the inputs that could differ by row are single values."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        if position or any(site.rank(other) > 2 for other in site.given[1:]):
            return None
        if any(site.has(other) and dims.product(site.shape(other)) != 1 for other in per_row):
            return None
        return axis if axis < site.rank(0) - 1 else None

    return rule


@op(
    "MatMulInteger",
    since=10,
    shape=matmul_shape,
    rows=rows_with_one_scale(2),
)
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None, /
) -> Array:
    if a_zero is not None:
        a_zero = for_each_row("A's zero point", a_zero, a)
    if b_zero is not None:
        b_zero = for_each_column("B's zero point", b_zero, b)
    left, right = centered(a, a_zero), centered(b, b_zero)
    parts = runs(a.shape[-1], _exact_terms(a, a_zero, b, b_zero)) if a.ndim else []
    if len(parts) < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        wide = np.float64 if len(parts) > 1 else np.float32
        return np.asarray(matmul(np.asarray(left, wide), np.asarray(right, wide))).astype(np.int32)
    first, *others = parts
    total = matmul(left[..., first], right[..., first, :]).astype(np.int32)
    for part in others:
        total += matmul(left[..., part], right[..., part, :]).astype(np.int32)
    return total


@op(
    "QLinearMatMul",
    since=10,
    shape=lambda site: product_shape(site.shape(0), site.shape(3)),
    rows=rows_with_one_scale(1, 2, 6, 7),
)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
    /,
) -> Array:
    if dtypes.is_integer(a.dtype) and dtypes.is_integer(b.dtype):
        sums = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    else:
        left = centered(a, for_each_row("A's zero point", a_zero, a))
        sums = matmul(left, centered(b, for_each_column("B's zero point", b_zero, b)))
    factor = (
        for_each_row("A's scale", widened(a_scale), a)
        * for_each_column("B's scale", widened(b_scale), b)
        / for_each_row("the output's scale", widened(y_scale), a)
    )
    return round_to(y_zero.dtype, sums * factor, for_each_row("the output's zero point", y_zero, a))


def _for_each_filter(name: str, values: Array, weight: Array, trailing: int) -> Array:
    if values.size != 1:
        require_shape(name, values, len(weight))
    return values.reshape(-1, *(1,) * trailing)


def _largest_partial_sum(pixels: Array, filters: Array) -> float:
    """A bound from the values at hand, which for trained weights is far below their types'."""
    low, high = float(pixels.min(initial=0)), float(pixels.max(initial=0))
    weights = filters.reshape(len(filters), math.prod(filters.shape[1:]))
    # A filter's length times the root of its size bounds the sum of its magnitudes.
    magnitude = np.sqrt(np.vecdot(weights, weights) * weights.shape[1]) * _ROUNDING_MARGIN
    imbalance = abs(weights @ np.ones(weights.shape[1], np.float32))
    # A sum is furthest from zero when the weights of each sign meet the pixels of one extreme.
    return float((magnitude * (high - low) + imbalance * abs(high + low)).max(initial=0)) / 2


class _IntegerConvolution(Convolution):
    def sums(self, x: Array, weight: Array, x_zero: Array | None, w_zero: Array | None) -> Array:
        """Whole numbers, in a float type that holds them exactly."""
        require_min_rank(weight, 3, "the weight")
        if x_zero is not None:
            x_zero = scalar(x_zero, "the input's zero point")
        if w_zero is not None:
            w_zero = _for_each_filter("the weight's zero point", w_zero, weight, weight.ndim - 1)
        pixels, filters = centered(x, x_zero), centered(weight, w_zero)
        may_round = math.prod(weight.shape[1:]) > _exact_terms(x, x_zero, weight, w_zero)
        if may_round and _largest_partial_sum(pixels, filters) >= _LARGEST_EXACT_FLOAT32:
            pixels, filters = pixels.astype(np.float64), filters.astype(np.float64)
        return self.convolve(pixels, filters)


@op("ConvInteger", since=10, shape=convolved_shape, rows=batch_rules.first_axis, slides=True)
class ConvInteger(_IntegerConvolution):
    def __call__(
        self, x: Array, weight: Array, x_zero: Array | None = None, w_zero: Array | None = None, /
    ) -> Array:
        return self.sums(x, weight, x_zero, w_zero).astype(np.int32)


@op(
    "QLinearConv",
    since=10,
    shape=partial(convolved_shape, weight=3),
    rows=batch_rules.first_axis,
    slides=True,
)
class QLinearConv(_IntegerConvolution):
    def __call__(
        self,
        x: Array,
        x_scale: Array,
        x_zero: Array,
        weight: Array,
        w_scale: Array,
        w_zero: Array,
        y_scale: Array,
        y_zero: Array,
        bias: Array | None = None,
        /,
    ) -> Array:
        steps = with_bias(self.sums(x, weight, x_zero, w_zero), bias).astype(np.float32, copy=False)
        steps *= (
            scalar(x_scale, "the input's scale")
            * _for_each_filter("the weight's scale", w_scale, weight, weight.ndim - 2)
            / scalar(y_scale, "the output's scale")
        )
        return round_to(y_zero.dtype, steps, scalar(y_zero, "the output's zero point"))
