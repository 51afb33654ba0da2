"""Finds products of 8-bit operands, and then takes the rounding of their results into them."""

from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Array, Node, Value
from tenserve_engine.ir.dtypes import FLOAT32, INT32, UINT8
from tenserve_engine.ops.fused.quantized import (
    BIAS,
    RESIDUAL,
    SCALE,
    WEIGHT,
    WEIGHT_ZERO,
    X_SCALE,
    Addition,
    Levels,
)
from tenserve_engine.passes.patterns import fused, kind_of, ops
from tenserve_engine.passes.products import absorb_padding, changed
from tenserve_engine.passes.quantized.grids import (
    BYTES,
    DEQUANTIZE,
    Activation,
    activation_behind,
    constant_of,
    quantize,
    rounding_of,
)
from tenserve_engine.passes.queries import along_axis, input_of, is_float32, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_ONE_NUMBER = (), (1,)
_INTEGER_PRODUCTS = fused.any_of("IntegerLinear", "IntegerConv")
_QUANTIZED_PRODUCTS = fused.any_of("QuantizedLinear", "QuantizedConv")
# A bias is rounded to the units of the sums if that moves no result by more steps than this.
_BIAS_TOLERANCE = 1 / 16
_INT32_MAX = 2**31 - 1
_LARGEST_TERM = 255 * 255


class _Weight(NamedTuple):
    """8-bit levels, and a grid that is one for all or varies along `axis`."""

    levels: Array
    scale: Array
    zero_point: Array | None
    axis: int | None

    def transposed(self) -> "_Weight":
        axis = None if self.axis is None else 1 - self.axis
        return self._replace(levels=self.levels.T, axis=axis)


def _weight_behind(edit: Editor, value: Value) -> _Weight | None:
    """The constant that `value` was dequantized from, whoever else reads it."""
    node = value.producer
    if node and kind_of(node) == ("", "Transpose") and value.rank == 2:
        weight = _weight_behind(edit, node.operands[0])
        swaps = node.attributes.get("perm", (1, 0)) == (1, 0)
        return weight.transposed() if weight and swaps else None
    if node is None or kind_of(node) not in DEQUANTIZE or not is_float32(value):
        return None
    levels, scale, zero = (constant_of(node.input(position)) for position in range(3))
    if levels is None or scale is None or (node.input(2) and zero is None):
        return None
    if levels.dtype not in BYTES or scale.dtype != FLOAT32 or not np.isfinite(scale).all():
        return None
    if zero is not None and zero.dtype != levels.dtype:
        return None
    grid = [array for array in (scale, zero) if array is not None and array.size != 1]
    axis, block_size = (edit.attributes(value)[name] for name in ("axis", "block_size"))
    if grid and (block_size or any(array.shape != (levels.shape[axis],) for array in grid)):
        return None
    zero = None if zero is None else zero.ravel()
    return _Weight(levels, scale.ravel(), zero, axis % levels.ndim if grid else None)


def _largest_sums(filters: Array, zero_point: Array | None, chosen: Array | slice) -> Array:
    """For each chosen filter, a bound on the magnitude of its sum over any input."""
    zeros = np.broadcast_to(0 if zero_point is None else zero_point, len(filters))[chosen, None]
    levels = filters[chosen].reshape(-1, filters[0].size).astype(np.int16)
    bounds: Array = 255 * np.abs(levels - zeros.astype(np.int16)).sum(1, np.int64)
    return bounds


def _integer_product(
    edit: Editor, name: str, x: Activation, weight: _Weight, bias: Value | None, **attributes: Any
) -> Replacement:
    if weight.axis not in (None, 1 if name == "IntegerLinear" else 0):
        return Decline("the weight's scale varies along the axis that is summed")
    filters = weight.levels.T if name == "IntegerLinear" else weight.levels
    is_deep = _LARGEST_TERM * filters[:1].size > _INT32_MAX
    if is_deep and _largest_sums(filters, weight.zero_point, slice(None)).max() > _INT32_MAX:
        return Decline("the product's sums could overflow int32")
    x_scale, x_zero = x.grid.as_inputs()
    weight_zero = None if weight.zero_point is None else Value.of(weight.zero_point)
    operands = x.levels, Value.of(weight.levels), x_zero, weight_zero, x_scale
    return edit.fuse(name, *operands, Value.of(weight.scale), bias, **attributes)


@rule(lambda x, weight: ops.Conv(x, weight))
def dequantized_convolution(edit: Editor, x: Value, weight: Value) -> Replacement:
    result, bias = edit.result, input_of(edit.result, 2)
    activation, filters = activation_behind(x), _weight_behind(edit, weight)
    if not activation or not filters or not result.shape or weight.rank not in (3, 4):
        return None
    if bias and (bias.constant is None or bias.shape != result.shape[1:2]):
        return Decline("the bias is not a constant with a value for each filter")
    attributes = edit.attributes(result)
    return _integer_product(edit, "IntegerConv", activation, filters, bias, **attributes)


@rule(lambda x, weight: ops.MatMul(x, weight))
def dequantized_matmul(edit: Editor, x: Value, weight: Value) -> Replacement:
    activation, matrix = activation_behind(x), _weight_behind(edit, weight)
    if not activation or not matrix or not x.rank or weight.rank != 2:
        return None
    return _integer_product(edit, "IntegerLinear", activation, matrix, None)


@rule(lambda x, weight: ops.Gemm(x, weight))
def dequantized_gemm(edit: Editor, x: Value, weight: Value) -> Replacement:
    attributes, bias = edit.attributes(edit.result), input_of(edit.result, 2)
    activation, matrix = activation_behind(x), _weight_behind(edit, weight)
    if not activation or not matrix or (x.rank, weight.rank) != (2, 2):
        return None
    vector = along_axis(bias, edit.result, -1) if bias else None
    if bias and vector is None:
        return Decline("the bias is not a constant with a value for each column")
    if attributes["transA"]:
        activation = activation._replace(levels=edit.add("Transpose", activation.levels))
    matrix = matrix.transposed() if attributes["transB"] else matrix
    matrix = matrix._replace(scale=matrix.scale * np.float32(attributes["alpha"]))
    bias = None if vector is None else Value.of(vector * np.float32(attributes["beta"]))
    return _integer_product(edit, "IntegerLinear", activation, matrix, bias)


def _rescaled_sums(edit: Editor, sums: Value, scale: Value | None) -> Replacement:
    """MatMulInteger or ConvInteger, cast to float32 and multiplied by `scale`."""
    node = producer_of(sums)
    x, weight, x_zero, weight_zero = map(node.input, range(4))
    is_linear = node.op_type == "MatMulInteger"
    if not x or not weight or weight.constant is None or not x.rank:
        return None
    if x.dtype not in BYTES or weight.dtype not in BYTES or not is_float32(edit.result, scale):
        return None
    if weight.rank not in ((2,) if is_linear else (3, 4)):
        return None
    per_filter = *_ONE_NUMBER, (weight.constant.shape[1 if is_linear else 0],)
    if x_zero and (x_zero.shape not in _ONE_NUMBER or x_zero.dtype != x.dtype):
        return None
    if weight_zero and (weight_zero.constant is None or weight_zero.shape not in per_filter):
        return None
    scales = _factors_of(scale, per_filter if is_linear else _ONE_NUMBER)
    if scales is None:
        return None
    name = "IntegerLinear" if is_linear else "IntegerConv"
    return edit.fuse(name, x, weight, x_zero, weight_zero, *scales, **edit.attributes(sums))


def _factors_of(
    scale: Value | None, constant_shapes: tuple[tuple[int, ...], ...]
) -> tuple[Value | None, Value] | None:
    """A scale as the product of one computed number and a constant."""
    one = Value.of(np.ones((), FLOAT32))
    if scale is None or (scale.constant is not None and scale.shape in constant_shapes):
        return None, scale or one
    if scale.producer and kind_of(scale.producer) == ("", "Mul"):
        a, b = scale.producer.operands
        for computed, fixed in (a, b), (b, a):
            is_fixed = fixed.constant is not None and fixed.shape in constant_shapes
            if is_fixed and computed.shape in _ONE_NUMBER:
                return computed, fixed
    return (scale, one) if scale.shape in _ONE_NUMBER else None


@rule(lambda scale: ops.Mul(ops.Cast(ops.MatMulInteger().named("sums")), scale))
def integer_matmul(edit: Editor, sums: Value, scale: Value) -> Replacement:
    return _rescaled_sums(edit, sums, scale)


@rule(lambda: ops.Cast(ops.MatMulInteger().named("sums")))
def product_of_activations(edit: Editor, sums: Value) -> Replacement:
    """Quantized attention, whose centered levels are whole numbers in float32."""
    a, b, a_zero, b_zero = map(producer_of(sums).input, range(4))
    if not a or not b or b.constant is not None or not is_float32(edit.result):
        return None
    if any(zero and zero.shape not in _ONE_NUMBER for zero in (a_zero, b_zero)):
        return Decline("a zero point is not one number")
    one, pairs = Value.of(np.ones((), FLOAT32)), ((a, a_zero), (b, b_zero))
    return edit.add("MatMul", *(edit.add("DequantizeLinear", x, one, zero) for x, zero in pairs))


@rule(lambda: ops.Cast(ops.ConvInteger().named("sums")))
def integer_convolution(edit: Editor, sums: Value) -> Replacement:
    return _rescaled_sums(edit, sums, None)


@rule(lambda scale: ops.Mul(_INTEGER_PRODUCTS().named("product"), scale))
def absorb_scale(edit: Editor, product: Value, scale: Value) -> Replacement:
    """The scale of a dynamically quantized convolution, or that of a BatchNorm."""
    node = producer_of(product)
    own, bias = constant_of(node.input(SCALE)), constant_of(node.input(BIAS))
    if own is None or node.input(RESIDUAL) or node.attributes.get("activation"):
        return None
    factor = along_axis(scale, product, -1 if node.op_type == "IntegerLinear" else 1)
    if factor is not None:
        changes = {SCALE: own * factor} | ({} if bias is None else {BIAS: bias * factor})
        return changed(edit, product, {at: Value.of(array) for at, array in changes.items()})
    factors = _factors_of(scale, _ONE_NUMBER) if is_float32(scale) else None
    computed, fixed = factors or (None, None)
    if not computed or not fixed or node.input(X_SCALE) or bias is not None:
        return None
    joined = Value.of(own.ravel() * fixed.constant)
    return changed(edit, product, {X_SCALE: computed, SCALE: joined})


def _integer_bias(product: Node, bias: Array) -> Array:
    """The bias, rounded, and clipped so that adding a sum cannot overflow int32.

    Quantizers write biases near that limit for filters whose weights are all about zero.
    """
    weight, zero = (constant_of(product.input(at)) for at in (WEIGHT, WEIGHT_ZERO))
    assert weight is not None
    filters = weight.T if product.op_type == "IntegerLinear" else weight
    whole: Array = np.rint(np.broadcast_to(bias, len(filters)))
    tight = np.abs(whole) > _INT32_MAX - _LARGEST_TERM * filters[0].size
    room = np.maximum(_INT32_MAX - _largest_sums(filters, zero, tight), 0)
    whole[tight] = whole[tight].clip(-room, room)
    return whole


@rule(lambda x: quantize(x))
def requantize_product(edit: Editor, x: Value) -> Replacement:
    rounding = rounding_of(edit)
    if rounding is None or next(edit.peel(_INTEGER_PRODUCTS(), rounding.source), None) is None:
        return None
    node = producer_of(rounding.source)
    x_scale, scale, bias = (constant_of(node.input(at)) for at in (X_SCALE, SCALE, BIAS))
    attributes = dict(node.attributes)
    if x_scale is None or scale is None or node.input(RESIDUAL) or attributes.pop("activation", 0):
        return None
    unit = x_scale.ravel() * scale.ravel()
    factor = unit / np.float32(rounding.grid.scale)
    exact = np.zeros(1) if bias is None else bias / unit.astype(np.float64)
    whole = _integer_bias(node, exact)
    if not (np.abs((whole - exact) * factor) <= _BIAS_TOLERANCE).all():
        return Decline("the bias cannot be written in the units of the product's int32 sums")
    operands = *node.inputs[:X_SCALE], None, Value.of(factor), Value.of(whole.astype(INT32))
    name = node.op_type.replace("Integer", "Quantized")
    return edit.fuse(name, *operands, levels=rounding.levels, **attributes)


def _is_open(edit: Editor, value: Value) -> bool:
    """Whether it comes from a quantized product that has no addition and no other reader."""
    is_product = next(edit.peel(_QUANTIZED_PRODUCTS(), value), None) is not None
    return is_product and input_of(value, RESIDUAL) is None


@rule(lambda a, b: fused.QuantizedAdd(a, b))
def absorb_addition(edit: Editor, a: Value, b: Value) -> Replacement:
    first, second, levels = edit.root.attributes["addition"]
    for product, residual, terms in (a, b, (first, second)), (b, a, (second, first)):
        if product is not residual and _is_open(edit, product):
            return changed(edit, product, {RESIDUAL: residual}, addition=Addition(*terms, levels))
    return None


@rule(lambda table: fused.Lookup(_QUANTIZED_PRODUCTS().named("product"), table))
def absorb_clip(edit: Editor, product: Value, table: Value) -> Replacement:
    """A Relu or a Clip that has the same grid on both sides."""
    entries, own = table.constant, edit.attributes(product)["levels"]
    if entries is None or entries.dtype != UINT8 or not _is_open(edit, product):
        return None
    if not np.array_equal(entries, np.arange(256).clip(entries[0], entries[-1])):
        return None
    levels = Levels(own.zero_point, int(entries[own.low]), int(entries[own.high]))
    return changed(edit, product, {}, levels=levels)


GROUP_RULES = [dequantized_convolution, dequantized_matmul, dequantized_gemm, absorb_padding]
RULES = [
    integer_matmul,
    product_of_activations,
    integer_convolution,
    absorb_scale,
    requantize_product,
    absorb_addition,
    absorb_clip,
]
