"""Operators on 8-bit integers.

`Integer` products give floats. `Quantized` operators give uint8 levels, which the next one reads as
they are. Their float arithmetic is spelled out step by step, and kernels match it to the bit.
"""

from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.ir import Array, DType, Shape
from tenserve_engine.ir.dtypes import FLOAT32, UINT8
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.fused.formula import Formula
from tenserve_engine.ops.fused.products import check_depth, finish
from tenserve_engine.ops.nn import pooling
from tenserve_engine.ops.nn.convolution import convolved_shape, with_bias
from tenserve_engine.ops.nn.quantized.products import ConvInteger, matmul_integer
from tenserve_engine.ops.nn.windows import Window
from tenserve_engine.ops.registry import FUSED, NEWEST, Declaration, op
from tenserve_engine.ops.shape_rules import broadcast_inputs, broadcast_shapes, like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.arithmetic import add

X, WEIGHT, X_ZERO, WEIGHT_ZERO, X_SCALE, SCALE, BIAS, RESIDUAL = range(8)
"""The inputs of all four products. Those of the weight hold one number, or one for each filter."""


class Levels(NamedTuple):
    """The uint8 values that a result may take, and the one that stands for zero."""

    zero_point: int
    low: int = 0
    high: int = 255

    def nearest(self, steps: Array) -> Array:
        """Round float32 values that are already divided by the result's scale."""
        levels = np.rint(steps) + np.float32(self.zero_point)
        return np.asarray(levels.clip(self.low, self.high), UINT8)


class Term(NamedTuple):
    """How a uint8 operand counts towards a result: its scale over the result's, and its zero."""

    ratio: float
    zero_point: int

    def centered(self, x: Array) -> Array:
        return np.subtract(x, self.zero_point, dtype=FLOAT32)

    def steps(self, x: Array) -> Array:
        return self.centered(x) * np.float32(self.ratio)


class Addition(NamedTuple):
    """The sum of two uint8 tensors, each on a grid of its own."""

    first: Term
    second: Term
    levels: Levels

    def __call__(self, a: Array, b: Array) -> Array:
        return self.levels.nearest(add(self.first.steps(a), self.second.steps(b)))


@op(
    "Lookup",
    domain=FUSED,
    shape=like_input,
    dtype=lambda site: site.dtype(1),
    rows=lambda _, position, axis: None if position else axis,
)
def lookup(x: Array, table: Array, /) -> Array:
    """Any function of one byte. The table has an entry for each of its 256 bit patterns."""
    return np.asarray(table[x.view(UINT8)])


@op(
    "QuantizedAdd",
    domain=FUSED,
    shape=broadcast_inputs,
    dtype=lambda _: UINT8,
    rows=batch_rules.broadcasting,
)
def quantized_add(a: Array, b: Array, /, *, addition: Addition) -> Array:
    return addition(a, b)


def _pooled_shape(site: Site) -> Shape:
    is_global = "kernel_shape" not in site.attributes
    return pooling.globally_pooled_shape(site) if is_global else pooling.pooled_shape(site)


@op(
    "QuantizedAveragePool",
    domain=FUSED,
    shape=_pooled_shape,
    dtype=lambda _: UINT8,
    rows=pooling.images_and_channels,
)
class QuantizedAveragePool:
    """Its other attributes are AveragePool's own. With none, it averages each whole image."""

    def __init__(self, *, term: Term, levels: Levels, opset: int = NEWEST, **window: Any) -> None:
        kind = pooling.AveragePool if opset >= 19 else pooling.EarlyAveragePool
        pool = kind(**window) if window else None
        self.window = pool.window if pool else Window()
        self._pool, self._term, self._levels = pool or pooling.global_average_pool, term, levels

    def __call__(self, x: Array, /) -> Array:
        mean = self._pool(self._term.centered(x))
        return self._levels.nearest(mean * np.float32(self._term.ratio))


def _with_residual(site: Site, shape: Shape) -> Shape:
    return broadcast_shapes(shape, site.shape(RESIDUAL)) if site.has(RESIDUAL) else shape


def _linear(dtype: DType) -> Declaration:
    return {
        "domain": FUSED,
        "shape": lambda site: _with_residual(site, (*site.shape(X)[:-1], site.shape(WEIGHT)[1])),
        "dtype": lambda _: dtype,
        "rows": batch_rules.leading_axes(X, X_ZERO, X_SCALE, RESIDUAL),
    }


def _convolution(dtype: DType) -> Declaration:
    return {
        "domain": FUSED,
        "shape": lambda site: _with_residual(site, convolved_shape(site)),
        "dtype": lambda _: dtype,
        "rows": batch_rules.batch_first(X, RESIDUAL),
        "slides": True,
    }


def _linear_sums(x: Array, weight: Array, x_zero: Array | None, weight_zero: Array | None) -> Array:
    check_depth(x, len(weight))
    return matmul_integer(x, weight, x_zero, weight_zero)


def _product_of(x_scale: Array | None, scale: Array) -> Array:
    return scale if x_scale is None else np.asarray(x_scale * scale)


def _along_channels(vector: Array, y: Array) -> Array:
    return vector.reshape(-1, *[1] * (y.ndim - 2))


@op("IntegerLinear", **_linear(FLOAT32))
def integer_linear(
    x: Array,
    weight: Array,
    x_zero: Array | None,
    weight_zero: Array | None,
    x_scale: Array | None,
    scale: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    /,
    *,
    activation: Formula | None = None,
) -> Array:
    """`x_zero` and `x_scale` each hold one number, or have the shape `x.shape[:-1] + (1,)`."""
    y = _linear_sums(x, weight, x_zero, weight_zero).astype(FLOAT32)
    y *= _product_of(x_scale, scale)
    if bias is not None:
        y += bias
    return finish(y, residual, activation)


@op("IntegerConv", **_convolution(FLOAT32))
class IntegerConv:
    """Its other attributes are Conv's own. `x_zero` and `x_scale` each hold one number."""

    def __init__(self, *, activation: Formula | None = None, **attributes: Any) -> None:
        self._sums, self._activation = ConvInteger(**attributes).sums, activation

    def __call__(
        self,
        x: Array,
        weight: Array,
        x_zero: Array | None,
        weight_zero: Array | None,
        x_scale: Array | None,
        scale: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        y = self._sums(x, weight, x_zero, weight_zero).astype(FLOAT32, copy=False)
        y *= _along_channels(_product_of(x_scale, scale), y)
        return finish(with_bias(y, bias), residual, self._activation)


def _requantized(
    steps: Array, levels: Levels, residual: Array | None, addition: Addition | None
) -> Array:
    y = levels.nearest(steps)
    return y if addition is None or residual is None else addition(y, residual)


@op("QuantizedLinear", **_linear(UINT8))
def quantized_linear(
    x: Array,
    weight: Array,
    x_zero: Array | None,
    weight_zero: Array | None,
    _x_scale: None,
    scale: Array,
    bias: Array,
    residual: Array | None = None,
    /,
    *,
    levels: Levels,
    addition: Addition | None = None,
) -> Array:
    """The int32 `bias` joins the sums, and `scale` takes those to steps of the result."""
    sums = _linear_sums(x, weight, x_zero, weight_zero) + bias
    return _requantized(sums.astype(FLOAT32) * scale, levels, residual, addition)


@op("QuantizedConv", **_convolution(UINT8))
class QuantizedConv:
    """As QuantizedLinear. Its other attributes are Conv's own."""

    def __init__(
        self, *, levels: Levels, addition: Addition | None = None, **attributes: Any
    ) -> None:
        self._sums, self._levels, self._addition = ConvInteger(**attributes), levels, addition

    def __call__(
        self,
        x: Array,
        weight: Array,
        x_zero: Array | None,
        weight_zero: Array | None,
        _x_scale: None,
        scale: Array,
        bias: Array,
        residual: Array | None = None,
    ) -> Array:
        sums = self._sums(x, weight, x_zero, weight_zero)
        sums += _along_channels(bias, sums)
        steps = sums.astype(FLOAT32) * _along_channels(scale, sums)
        return _requantized(steps, self._levels, residual, self._addition)
