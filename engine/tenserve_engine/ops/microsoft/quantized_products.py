"""Quantized matrix products with a scale and a bias applied."""

import numpy as np

from tenserve_engine.ir import Array, Shape, dtypes
from tenserve_engine.ops.nn.quantized.linear import dynamic_quantize_linear, round_to
from tenserve_engine.ops.nn.quantized.products import (
    for_each_column,
    matmul_integer,
    rows_with_one_scale,
)
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_broadcast_to,
    require_rank,
    require_shape,
    scalar,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.products import matmul_shape


def _rescaled_rows(site: Site, position: int, axis: int) -> int | tuple[int | None, ...] | None:
    scales_rows = any(size != 1 for scale in (2, 3) for size in site.shape(scale)[:-1])
    return None if scales_rows else rows_with_one_scale(4)(site, position, axis)


def _broadcasting(name: str, scale: Array, y: Array) -> Array:
    if scale.size == 1:
        return widened(scale).reshape(())
    require_broadcast_to(scale, y.shape, name)
    return widened(scale)


@op(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    shape=matmul_shape,
    dtype=lambda site: site.dtype(2),
    rows=_rescaled_rows,
)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
    /,
) -> Array:
    """The scales come in either order, as ONNX Runtime found them in the `Mul` that it fused."""
    y = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    y *= _broadcasting("A's scale", a_scale, y) * _broadcasting("B's scale", b_scale, y)
    if bias is not None:
        require_shape("the bias", bias, *y.shape[-1:])
        y += widened(bias)
    return y.astype(a_scale.dtype, copy=False)


@op("DynamicQuantizeMatMul", domain=MICROSOFT, shape=matmul_shape, dtype=input_dtype)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None, /
) -> Array:
    quantized, a_scale, a_zero = dynamic_quantize_linear(widened(a))
    y = matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)
    return y.astype(a.dtype, copy=False)


def _qgemm_shape(site: Site) -> Shape:
    return site.shape(0)[1 if site["transA"] else 0], site.shape(3)[0 if site["transB"] else 1]


def _qgemm_rows(site: Site, position: int, axis: int) -> int | None:
    if position == 6:
        return 0 if site.rank(6) == 2 and axis == 0 else None
    return 0 if position == 0 and axis == bool(site["transA"]) else None


@op(
    "QGemm",
    domain=MICROSOFT,
    shape=_qgemm_shape,
    dtype=lambda site: site.dtype(8 if site.has(8) else 0) if site.has(7) else dtypes.FLOAT32,
    rows=_qgemm_rows,
)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    require_rank("A", a, 2)
    require_rank("B", b, 2)
    a, b = a.T if transA else a, b.T if transB else b
    sums = matmul_integer(a, b, scalar(a_zero, "A's zero point"), b_zero)
    if c is not None:
        require_broadcast_to(c, sums.shape, "C")
        sums += c
    y = sums.astype(np.float32)
    factor = alpha * scalar(a_scale, "A's scale") * for_each_column("B's scale", b_scale, b)
    if y_scale is None:
        y *= factor
        return y
    y *= factor / scalar(y_scale, "the output's scale")
    if y_zero is None:
        return round_to(a.dtype, y, None)
    return round_to(y_zero.dtype, y, scalar(y_zero, "the output's zero point"))
