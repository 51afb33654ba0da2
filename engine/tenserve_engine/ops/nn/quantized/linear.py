"""Linear quantization: per tensor, along an axis, or in blocks."""

from functools import cache

import ml_dtypes
import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dims, dtypes
from tenserve_engine.ir.dtypes import UINT8
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import positive, require_shape
from tenserve_engine.ops.tensor.precision import widened


@cache
def limits_of(dtype: DType) -> tuple[float, float]:
    info = (ml_dtypes.iinfo if dtypes.is_integer(dtype) else ml_dtypes.finfo)(dtype)
    return float(info.min), float(info.max)


def centered(x: Array, zero_point: Array | None) -> Array:
    """A new float32 array; exact for every type but int32."""
    values = x.astype(np.float32)
    if zero_point is not None and (offset := zero_point.astype(np.float32)).any():
        values -= offset
    return values


def round_to(dtype: DType, steps: Array, zero_point: Array | None, saturate: bool = True) -> Array:
    """The stored form of values that are already divided by their scale, which it overwrites."""
    steps = np.asarray(steps)
    if dtypes.is_integer(dtype):
        np.rint(steps, out=steps)
    if zero_point is not None and (offset := zero_point.astype(steps.dtype)).any():
        steps += offset
    if saturate or dtypes.is_integer(dtype):
        steps.clip(*limits_of(dtype), out=steps)
    if dtypes.is_integer(dtype):
        # The standard is silent on NaN. ONNX Runtime gives it the lowest level.
        np.fmax(steps, limits_of(dtype)[0], out=steps)
    return steps.astype(dtype)


def _spread(name: str, values: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = normalize_axis(axis if x.ndim > 1 else 0, x.ndim)
    size = x.shape[axis]
    if not block_size:
        require_shape(name, values, size)
        return values.reshape(size, *(1,) * (x.ndim - 1 - axis))
    blocks = ceil_divide(size, positive("block_size", block_size))
    require_shape(name, values, *x.shape[:axis], blocks, *x.shape[axis + 1 :])
    return values.take(np.arange(size) // block_size, axis)


def _quantized_dtype(site: Site) -> DType:
    if site.has(2):
        return site.dtype(2)
    return dtypes.from_code(site["output_dtype"]) if site["output_dtype"] else UINT8


def _dequantized_dtype(site: Site) -> DType:
    return dtypes.from_code(site["output_dtype"]) if site["output_dtype"] else site.dtype(1)


def _axes_with_one_scale(site: Site, position: int, axis: int) -> int | None:
    if position:
        return None
    if all(dims.product(site.shape(p)) == 1 for p in site.given[1:]):
        return axis
    if site["block_size"] or site.rank(0) == 1:
        return None
    return None if axis == normalize_axis(site["axis"], site.rank(0)) else axis


@op(
    "QuantizeLinear",
    domain=MICROSOFT,
    shape=like_input,
    dtype=_quantized_dtype,
    rows=_axes_with_one_scale,
)
@op("QuantizeLinear", since=10, shape=like_input, dtype=_quantized_dtype, rows=_axes_with_one_scale)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = dtypes.from_code(output_dtype) if output_dtype else UINT8
    if zero_point is not None:
        if output_dtype and dtype != zero_point.dtype:
            raise OperatorError(f"output_dtype is {dtype} but the zero point is {zero_point.dtype}")
        dtype = zero_point.dtype
        zero_point = _spread("the zero point", zero_point, x, axis, block_size)
    scale = _spread("the scale", scale, x, axis, block_size)
    if precision:
        x, scale = x.astype(dtypes.from_code(precision)), scale.astype(dtypes.from_code(precision))
    steps = np.asarray(widened(x) / widened(scale))
    if precision:
        steps = widened(steps.astype(x.dtype))
    return round_to(dtype, steps, zero_point, bool(saturate))


@op(
    "DequantizeLinear",
    domain=MICROSOFT,
    shape=like_input,
    dtype=_dequantized_dtype,
    rows=_axes_with_one_scale,
)
@op(
    "DequantizeLinear",
    since=10,
    shape=like_input,
    dtype=_dequantized_dtype,
    rows=_axes_with_one_scale,
)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    if zero_point is not None:
        zero_point = _spread("the zero point", zero_point, x, axis, block_size)
    y = centered(x, zero_point)
    y *= _spread("the scale", widened(scale), x, axis, block_size)
    return y.astype(dtypes.from_code(output_dtype) if output_dtype else scale.dtype, copy=False)


@op("DynamicQuantizeLinear", since=11, shape=lambda site: [site.shape(0), (), ()])
def dynamic_quantize_linear(x: Array, /) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if low == high else (high - low) / 255, np.float32)
    zero_point = round_to(UINT8, -low / scale, None)
    return round_to(UINT8, x / scale, zero_point), scale, zero_point
