"""Operators that make a tensor from a few numbers."""

import math
from collections.abc import Sequence

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, DType, dims, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.shape_rules import dtype_attribute, like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import mixed_types, require_choice, scalar, sizes
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import dims_or_none, is_known, static


def _fill_dtype(site: Site) -> DType:
    return dtypes.FLOAT32 if site["value"] is None else np.asarray(site["value"]).dtype


@op("ConstantOfShape", since=9, shape=lambda site: dims_or_none(site, 0), dtype=_fill_dtype)
def constant_of_shape(shape: Array, /, *, value: Array | None = None) -> Array:
    target = sizes(shape, "the shape")
    fill = np.zeros((), np.float32) if value is None else scalar(value, "value")
    reserve(math.prod(target) * fill.itemsize)
    return np.full(target, fill, fill.dtype)


def _range_length(start: float, limit: float, delta: float) -> int:
    if delta == 0:
        raise OperatorError("delta is 0, so the range would never end")
    if isinstance(delta, int):
        return max(int(-((start - limit) // delta)), 0)
    steps = (limit - start) / delta
    if not math.isfinite(steps):
        raise OperatorError(f"a range from {start} to {limit} by {delta} has no finite length")
    return max(math.ceil(steps), 0)


def _range_shape(site: Site) -> PartialShape:
    if not all(is_known(site, position) for position in range(3)):
        return (None,)
    if not dtypes.is_integer(site.dtype(0)):
        return (_range_length(*(float(site.array(position).item()) for position in range(3))),)
    (start,), (limit,), (delta,) = (site.dims(position) for position in range(3))
    if not isinstance(delta, int):
        return (dims.apply(_range_length, start, limit, delta),)
    span = limit - start if delta > 0 else start - limit
    return (dims.maximum((span + abs(delta) - 1) // abs(delta), 0),)


def _range_values(site: Site) -> Array:
    (start,), (delta,), (length,) = site.dims(0), site.dims(2), static(site.output_shape())
    return np.array([start + step * delta for step in range(length)], object)


@op("Range", since=11, shape=_range_shape, values=_range_values, counts=True)
def arange(start: Array, limit: Array, delta: Array, /, *, stash_type: int = 1) -> Array:
    if not start.dtype == limit.dtype == delta.dtype:
        raise mixed_types(start, limit, delta)
    named = {"start": start, "limit": limit, "delta": delta}
    first, last, step = (widened(scalar(x, name)).item() for name, x in named.items())
    length = _range_length(first, last, step)
    reserve(length * 8)
    if start.itemsize < 4 and dtypes.is_float(start.dtype):
        require_choice("stash_type", stash_type, (1, 11))
    steps: Array = np.arange(length, dtype=np.int64 if isinstance(step, int) else np.float64)
    if (first, step) != (0, 1):
        steps *= step
        steps += first
    return steps.astype(start.dtype, copy=False)


@op("EyeLike", since=9, shape=like_input, dtype=dtype_attribute("dtype"))
def eye_like(x: Array, /, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise OperatorError(f"the input must be a matrix, but has shape {list(x.shape)}")
    rows, columns = x.shape
    return np.eye(rows, columns, k, dtypes.from_code(dtype) if dtype else x.dtype)


def _with_axis(shape: Sequence[Dim], axis: int, size: Dim | None) -> PartialShape:
    axis = normalize_axis(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def _one_hot_shape(site: Site) -> PartialShape:
    (depth,) = dims_or_none(site, 1)
    return _with_axis(
        site.shape(0), site["axis"], int(depth) if isinstance(depth, float) else depth
    )


def _one_hot_rows(site: Site, position: int, axis: int) -> int | None:
    return None if position else axis + (axis >= normalize_axis(site["axis"], site.rank(0) + 1))


def _one_hot(indices: Array, depth: Array, values: Array, axis: int, *, wraps: bool) -> Array:
    classes = int(scalar(depth, "depth").astype(np.int64))
    if classes < 1:
        raise OperatorError(f"depth must be positive, but is {depth.item()}")
    if values.shape != (2,):
        raise OperatorError(f"values must be [off, on], but has shape {list(values.shape)}")
    axis = normalize_axis(axis, indices.ndim + 1)
    reserve(indices.size * classes * values.itemsize)
    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    result = np.full(shape, values[:1], values.dtype)
    whole = indices.astype(np.int64)[None]
    hot = np.nonzero((whole >= (-classes if wraps else 0)) & (whole < classes))
    result[(*hot[1 : axis + 1], whole[hot], *hot[axis + 1 :])] = values[1:]
    return result


@op("OneHot", since=9, until=10, shape=_one_hot_shape, rows=_one_hot_rows)
def one_hot_from_zero(indices: Array, depth: Array, values: Array, /, *, axis: int = -1) -> Array:
    """Before opset 11, a negative index selects no class."""
    return _one_hot(indices, depth, values, axis, wraps=False)


@op("OneHot", since=11, shape=_one_hot_shape, rows=_one_hot_rows)
def one_hot(indices: Array, depth: Array, values: Array, /, *, axis: int = -1) -> Array:
    return _one_hot(indices, depth, values, axis, wraps=True)
