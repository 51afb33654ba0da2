"""Matrix products and determinants."""

import math

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Shape, dtypes
from tenserve_engine.ops.batch_rules import broadcasting
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import broadcast_shapes
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    mixed_types,
    require_broadcast_to,
    require_indices,
    require_min_rank,
    require_square,
)
from tenserve_engine.ops.tensor.precision import in_float, widened
from tenserve_engine.ops.tensor.shared_rules import same_axis_except

# Up to this many elements an integer product takes less time than looking for a faster way.
_SMALL = 256


def working_dtype(terms: int, *operands: Array) -> DType:
    """A type that BLAS has, if sums of that many products of these operands are sound in one."""
    dtype = operands[0].dtype
    if any(operand.dtype != dtype for operand in operands):
        raise mixed_types(*operands)
    if dtype.kind not in "iu":
        return dtypes.FLOAT32 if dtype.itemsize < 4 else dtype
    if all(operand.size <= _SMALL for operand in operands):
        return dtype
    peaks = (max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in operands)
    bound = terms * math.prod(peaks)
    if bound > 2**53:
        return dtype
    return np.dtype(np.float32 if bound <= 2**24 else np.float64)


def rounded_to(result: Array, dtype: DType) -> Array:
    """Integers wrap around, as they would have in their own arithmetic."""
    if dtype.kind in "iu" and result.dtype.kind == "f":
        result = result.astype(np.int64)
    return result.astype(dtype, copy=False)


def _product(a: Array, b: Array) -> Array:
    try:
        if b.ndim == 2 and a.ndim > 2 and a.size:
            rows: Array = a.reshape(-1, a.shape[-1]) @ b
            return rows.reshape(*a.shape[:-1], b.shape[1])
        return np.asarray(a @ b)
    except ValueError:
        raise OperatorError(
            f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}: the inner sizes must be "
            "equal, and any leading sizes must broadcast"
        ) from None


def product_shape(a: Shape, b: Shape) -> Shape:
    return broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def matmul_shape(site: Site) -> Shape:
    return product_shape(site.shape(0), site.shape(1))


def _matmul_rows(site: Site, position: int, axis: int) -> int | None:
    rank, other_rank = site.rank(position), site.rank(1 - position)
    if rank == 1 or axis == rank - 1 - position:
        return None
    if other_rank == 1:
        return min(axis, rank - 2)
    return axis + max(other_rank - rank, 0)


@op("MatMul", shape=matmul_shape, rows=_matmul_rows)
def matmul(a: Array, b: Array, /) -> Array:
    if a.dtype == b.dtype and a.dtype.char in "fd":
        return _product(a, b)
    working = working_dtype(a.shape[-1] if a.ndim else 0, a, b)
    return rounded_to(_product(np.asarray(a, working), np.asarray(b, working)), a.dtype)


def gemm_shape(site: Site) -> Shape:
    a, b = site.shape(0), site.shape(1)
    a = (1, *a) if len(a) == 1 else a
    rows = a[:-2] + a[-1:] if site["transA"] else a[:-1]
    return (*rows, b[0 if site["transB"] else 1])


def gemm_rows(site: Site, position: int, axis: int) -> int | None:
    rank = site.rank(0)
    if position == 2:
        return broadcasting(site, position, axis)
    if position == 1:
        return max(rank - 1, 1) if axis == (0 if site["transB"] else 1) else None
    if rank == 1:
        return 0 if site["transA"] else None
    contracted = rank - 2 if site["transA"] else rank - 1
    return None if axis == contracted else min(axis, rank - 2)


@op("Gemm", since=7, until=28, shape=gemm_shape, rows=gemm_rows)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise OperatorError(f"B must be a matrix, but has shape {list(b.shape)}")
    require_min_rank(a, 1, "A")
    left = np.atleast_2d(a)  # As in ONNX Runtime, a vector is one row.
    result = matmul(widened(left.mT if transA else left), widened(b.T if transB else b))
    if result.dtype.kind in "iu" and (alpha, beta) != (1, 1):
        result = result.astype(np.float64)
    if alpha != 1:
        result *= alpha
    if c is not None and beta != 0:
        if c.dtype != a.dtype:
            raise mixed_types(a, c)
        require_broadcast_to(c, result.shape, "C")
        result += widened(c) if beta == 1 else widened(c) * beta
    return rounded_to(result, a.dtype)


def _any_rank_gemm_shape(site: Site) -> Shape:
    shape = gemm_shape(site)
    return shape[1:] if site.rank(0) == 1 else shape


def _any_rank_gemm_rows(site: Site, position: int, axis: int) -> int | None:
    if site.rank(0) > 1 or position == 2:
        return gemm_rows(site, position, axis)
    return 0 if position == 1 and gemm_rows(site, position, axis) is not None else None


@op("Gemm", since=29, shape=_any_rank_gemm_shape, rows=_any_rank_gemm_rows)
def any_rank_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """From opset 29 a vector gives a vector, and is never transposed."""
    if a.ndim != 1:
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    row: Array = gemm(a, b, c, alpha=alpha, beta=beta, transB=transB)[0]
    return row


def _grouped_shape(site: Site) -> Shape:
    return site.shape(0)[0], site.shape(2)[1], site.shape(1)[1 if site["transB"] else 2]


# No rows rule: a row's rounding depends on how many other rows chose the same group.
@op("GroupedMatMul", since=29, shape=_grouped_shape)
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array | None = None, /, *, transB: int = 0
) -> Array:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or len(x) != len(groups):
        raise OperatorError(
            f"shapes {list(x.shape)}, {list(weights.shape)} and {list(groups.shape)} "
            "must be [M, K], [G, K, N] and [M, S]"
        )
    matrices = weights.mT if transB else weights
    count, _, columns = matrices.shape
    if bias is not None and bias.shape != (count, columns):
        raise OperatorError(f"the bias has shape {list(bias.shape)}, not [{count}, {columns}]")
    if groups.size and groups.min() < 0:
        raise OperatorError(f"group index {groups.min()} is negative")
    require_indices(groups, 0, count)
    result = np.empty((*groups.shape, columns), x.dtype)
    for group in interruptible(np.unique(groups)):
        rows, slots = np.nonzero(groups == group)
        product = matmul(widened(x[rows]), widened(matrices[group]))
        result[rows, slots] = product if bias is None else product + widened(bias[group])
    return result


@op(
    "Det",
    since=11,
    shape=lambda site: site.shape(0)[:-2],
    rows=same_axis_except(lambda site: (-2, -1)),
)
@in_float
def det(x: Array, /) -> Array:
    require_square(x)
    return np.asarray(np.linalg.det(x))
