"""Operators that dequantize their inputs, apply a standard operator and quantize the result."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Shape
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.nn import pooling
from tenserve_engine.ops.nn.quantized import products
from tenserve_engine.ops.nn.quantized.linear import dequantize_linear, round_to
from tenserve_engine.ops.nn.softmax import flattened, softmax
from tenserve_engine.ops.nn.windows import Geometry, PoolingWindow, Window
from tenserve_engine.ops.registry import MICROSOFT, PartialShape, op
from tenserve_engine.ops.shape_rules import broadcast_shapes, input_dtype, like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor import activations, arithmetic, joining, logic
from tenserve_engine.ops.tensor.operands import scalar
from tenserve_engine.ops.tensor.shared_rules import same_axis, static


def _real(x: Array, scale: Array, zero: Array | None) -> Array:
    zero = None if zero is None else scalar(zero, "the zero point")
    return dequantize_linear(x, scalar(scale, "the scale"), zero)


def _stored(y: Array, dtype: DType, scale: Array, zero: Array | None) -> Array:
    zero = None if zero is None else scalar(zero, "the output's zero point")
    return round_to(dtype, y / scalar(scale, "the output's scale"), zero)


def _declare_binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @op(
        name,
        domain=MICROSOFT,
        shape=lambda site: broadcast_shapes(site.shape(0), site.shape(3)),
        dtype=input_dtype,
        rows=batch_rules.broadcasting_only(0, 3),
    )
    def quantized(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
        /,
    ) -> Array:
        y = function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _stored(y, a.dtype, y_scale, y_zero)


_declare_binary("QLinearAdd", arithmetic.add)
_declare_binary("QLinearMul", arithmetic.mul)


@op(
    "QLinearWhere",
    domain=MICROSOFT,
    shape=lambda site: broadcast_shapes(site.shape(0), site.shape(1), site.shape(4)),
    dtype=lambda site: site.dtype(1),
    rows=batch_rules.broadcasting_only(0, 1, 4),
)
def qlinear_where(
    condition: Array,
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
    y = logic.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _stored(y, a.dtype, y_scale, y_zero)


class _Unary:
    function: Callable[[Array], Array]

    def __call__(
        self,
        x: Array,
        scale: Array,
        zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
        /,
    ) -> Array:
        return _stored(self.function(_real(x, scale, zero)), x.dtype, y_scale, y_zero)


@op("QLinearSigmoid", domain=MICROSOFT, shape=like_input, dtype=input_dtype, rows=same_axis)
class QLinearSigmoid(_Unary):
    def __init__(self) -> None:
        self.function = activations.sigmoid


@op("QLinearLeakyRelu", domain=MICROSOFT, shape=like_input, dtype=input_dtype, rows=same_axis)
class QLinearLeakyRelu(_Unary):
    def __init__(self, *, alpha: float = 0.01) -> None:
        self.function = partial(activations.leaky_relu, alpha=alpha)


def _softmax_rows(site: Site, position: int, axis: int) -> int | None:
    return axis if position == 0 and axis < normalize_axis(site["axis"], site.rank(0)) else None


@op("QLinearSoftmax", domain=MICROSOFT, shape=like_input, dtype=input_dtype, rows=_softmax_rows)
class QLinearSoftmax(_Unary):
    def __init__(self, *, opset: int, axis: int = -1) -> None:
        self.function = partial(softmax if opset >= 13 else flattened(softmax), axis=axis)


def _in_layout(pool: Callable[[Array], Array], channels_last: int) -> Callable[[Array], Array]:
    if channels_last:
        return lambda x: np.moveaxis(pool(np.moveaxis(x, -1, 1)), 1, -1)
    return pool


def _pooled_shape(site: Site) -> Shape:
    shape, last = site.shape(0), site.attributes.get("channels_last", 1)
    image = shape[1:-1] if last else shape[2:]
    sizes: Shape = (1,) * len(image)
    if "kernel_shape" in site.attributes:
        sizes = PoolingWindow.of(site.attributes).output_sizes(image, site["kernel_shape"])
    return (shape[0], *sizes, shape[-1]) if last else (*shape[:2], *sizes)


@op(
    "QLinearGlobalAveragePool",
    domain=MICROSOFT,
    shape=_pooled_shape,
    dtype=input_dtype,
    rows=batch_rules.first_axis,
)
class QLinearGlobalAveragePool(_Unary):
    def __init__(self, *, channels_last: int = 0) -> None:
        self.function = _in_layout(pooling.global_average_pool, channels_last)


class _WholeWindowAverage(pooling.AveragePool):
    """With `count_include_pad`, ONNX Runtime's quantized pool also counts what overhangs."""

    def _divisor(self, geometry: Geometry) -> Array | int:
        return math.prod(geometry.kernel) if self.counts_padding else super()._divisor(geometry)


@op(
    "QLinearAveragePool",
    domain=MICROSOFT,
    shape=_pooled_shape,
    dtype=input_dtype,
    rows=batch_rules.first_axis,
)
class QLinearAveragePool(_Unary):
    def __init__(
        self,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        channels_last: int = 0,
        count_include_pad: int = 0,
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        pool = _WholeWindowAverage(
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )
        self.function = _in_layout(pool, channels_last)


@op(
    "NhwcMaxPool",
    domain=MICROSOFT,
    shape=_pooled_shape,
    dtype=input_dtype,
    rows=batch_rules.first_axis,
)
class NhwcMaxPool:
    def __init__(
        self,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.pool = pooling.MaxPool(
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            dilations=dilations,
            pads=pads,
            strides=strides,
        )

    def __call__(self, x: Array, /) -> Array:
        return np.moveaxis(np.asarray(self.pool(np.moveaxis(x, -1, 1))), 1, -1)


def _convolved_shape(site: Site) -> Shape:
    shape, weight, last = site.shape(0), site.shape(3), site["channels_last"]
    image = shape[1:-1] if last else shape[2:]
    sizes = Window.of(site.attributes).output_sizes(image, tuple(static(weight[2:])))
    return (shape[0], *sizes, weight[0]) if last else (shape[0], weight[0], *sizes)


@op(
    "QLinearConv",
    domain=MICROSOFT,
    shape=_convolved_shape,
    dtype=lambda site: site.dtype(7),
    rows=batch_rules.first_axis,
)
class QLinearConv:
    """The standard's operator, for images whose channels may come last."""

    def __init__(
        self,
        *,
        auto_pad: str = "NOTSET",
        channels_last: int = 0,
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.channels_last = channels_last
        self.convolution = products.QLinearConv(
            auto_pad=auto_pad,
            dilations=dilations,
            group=group,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )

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
        others = x_scale, x_zero, weight, w_scale, w_zero, y_scale, y_zero, bias
        return _in_layout(lambda image: self.convolution(image, *others), self.channels_last)(x)


def _joined_shape(site: Site) -> PartialShape:
    shapes = [site.shape(position) for position in range(2, len(site.node.inputs), 3)]
    return joining.concatenated_shape(shapes, site["axis"])


def _joined_rows(site: Site, position: int, axis: int) -> int | None:
    return (
        axis if position % 3 == 2 and axis != normalize_axis(site["axis"], site.rank(2)) else None
    )


@op(
    "QLinearConcat",
    domain=MICROSOFT,
    shape=_joined_shape,
    dtype=lambda site: site.dtype(1),
    rows=_joined_rows,
)
def qlinear_concat(y_scale: Array, y_zero: Array, /, *inputs: Array, axis: int) -> Array:
    if not inputs or len(inputs) % 3:
        raise OperatorError("each tensor to join must be followed by its scale and zero point")
    parts = map(_real, inputs[::3], inputs[1::3], inputs[2::3])
    return _stored(joining.concat(*parts, axis=axis), y_zero.dtype, y_scale, y_zero)
