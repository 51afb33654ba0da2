"""Turns products with quantized weights into those that kernels take."""

from functools import partial

import numpy as np

from tenserve_engine.ir import Array, Value
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT32, UINT8, to_code
from tenserve_engine.ops.microsoft.codebook_quantized import MatMulBnb4
from tenserve_engine.passes.patterns import microsoft, ops
from tenserve_engine.passes.queries import input_of, is_float32, number
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule
from tenserve_engine.storage.cache import Cache

_BYTES = UINT8, INT8
_ONE_NUMBER = (), (1,)


@rule(lambda x, packed, scales: microsoft.MatMulNBits(x, packed, scales))
def fuse_block_linear(edit: Editor, x: Value, packed: Value, scales: Value) -> Replacement:
    zero_points, block_of, bias = (input_of(edit.result, position) for position in (3, 4, 5))
    attributes = edit.attributes(edit.result)
    if block_of or not is_float32(x, scales, bias) or (bias and bias.shape != (attributes["N"],)):
        return None
    product = edit.fuse("BlockLinear", x, packed, scales, zero_points, **attributes)
    return edit.add("Add", product, bias) if bias else product


def _codebook_to_linear(
    edit: Editor, x: Value, packed: Value, scales: Value, cache: Cache
) -> Replacement:
    """The expanded weight goes into the cache, so that only one is in private memory at a time."""
    if packed.constant is None or scales.constant is None or not is_float32(x, scales):
        return None
    attributes, sources = edit.attributes(edit.result), [packed.constant, scales.constant]
    expand = partial(MatMulBnb4(**attributes).matrix, *sources)
    return edit.fuse("Linear", x, Value.of(cache.array(f"bnb4 {attributes}", sources, expand)))


@rule(lambda x, weight, scale: ops.Mul(ops.Cast(ops.MatMulInteger(x, weight).named("sums")), scale))
def fuse_integer_linear(
    edit: Editor, x: Value, weight: Value, sums: Value, scale: Value
) -> Replacement:
    if weight.constant is None or weight.rank != 2 or not x.rank:
        return None
    if x.dtype not in _BYTES or weight.dtype not in _BYTES or not is_float32(scale):
        return None
    x_zero, weight_zero = input_of(sums, 2), input_of(sums, 3)
    per_column = *_ONE_NUMBER, weight.constant.shape[1:]
    if any(value and value.shape not in per_column for value in (scale, weight_zero)):
        return None
    if x_zero and x_zero.shape not in _ONE_NUMBER:
        return None
    return edit.fuse("IntegerLinear", x, weight, x_zero, weight_zero, scale)


def _per_filter(value: Value | None, weight: Array) -> Array | None:
    """A constant with one number in all or one for each filter, to broadcast over the weight."""
    if value is None:
        return np.zeros((), np.float32)
    if value.constant is None or value.shape not in (*_ONE_NUMBER, weight.shape[:1]):
        return None
    return value.constant.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))


def _centred(weight: Value, zero_point: Value | None) -> Array | None:
    if weight.constant is None or weight.dtype not in _BYTES:
        return None
    zero = _per_filter(zero_point, weight.constant)
    return None if zero is None else weight.constant.astype(np.float32) - zero


@rule(lambda x, weight: ops.Cast(ops.ConvInteger(x, weight).named("sums")))
def integer_convolution_to_float(edit: Editor, x: Value, weight: Value, sums: Value) -> Replacement:
    """Sums that are at once made floats can be summed as floats."""
    x_zero, centred = input_of(sums, 2), _centred(weight, input_of(sums, 3))
    if centred is None or x.dtype not in _BYTES or not is_float32(edit.result):
        return None
    if not x.rank or (x_zero and x_zero.shape not in _ONE_NUMBER):
        return None
    levels = edit.add("Cast", x, to=to_code(FLOAT32))
    if x_zero:
        levels = edit.add("Sub", levels, edit.add("Cast", x_zero, to=to_code(FLOAT32)))
    return edit.add("Conv", levels, Value.of(centred), **edit.attributes(sums))


@rule(lambda x: ops.QLinearConv(x))
def quantized_convolution_to_float(edit: Editor, x: Value) -> Replacement:
    """Spells it as a file in QDQ form would."""
    x_scale, x_zero, weight, scale, zero, y_scale, y_zero, bias = (
        input_of(edit.result, position) for position in range(1, 9)
    )
    centred, x_step = _centred(weight, zero) if weight else None, number(x_scale)
    steps = None if centred is None else _per_filter(scale, centred)
    if centred is None or steps is None or x_step is None or number(y_scale) is None:
        return None
    if any(point is None or point.shape not in _ONE_NUMBER for point in (x_zero, y_zero)):
        return None
    if bias:
        if bias.constant is None or bias.dtype != INT32 or bias.shape != centred.shape[:1]:
            return None
        bias = Value.of((bias.constant * steps.ravel() * x_step).astype(np.float32))
    real = edit.add("DequantizeLinear", x, x_scale, x_zero)
    y = edit.add("Conv", real, Value.of(centred * steps), bias, **edit.attributes(edit.result))
    return edit.add("QuantizeLinear", y, y_scale, y_zero)


def rules(cache: Cache) -> list[Rule]:
    codebook = rule(lambda x, packed, scales: microsoft.MatMulBnb4(x, packed, scales))
    return [
        fuse_block_linear,
        codebook(partial(_codebook_to_linear, cache=cache)),
        fuse_integer_linear,
        integer_convolution_to_float,
        quantized_convolution_to_float,
    ]
