"""Writing elements by index, into a copy."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.gathering import element_index, flat_offsets, tuple_index
from tenserve_engine.ops.tensor.operands import integers, mixed_types
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import static

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _require_updates(data: Array, updates: Array, shape: tuple[int, ...]) -> None:
    if updates.dtype != data.dtype:
        raise mixed_types(data, updates)
    if updates.shape != shape:
        raise OperatorError(f"updates have shape {list(updates.shape)}, but need {list(shape)}")


def _scattered(
    data: Array, index: tuple[Array, ...], updates: Array, reduction: _Reduction
) -> Array:
    if reduction == "none":
        result = data.copy("K")
        slices: Any = (*index, ...)
        result[slices] = updates
        return result
    if data.dtype == dtypes.STRING:
        raise OperatorError(f"reduction {reduction!r} needs numbers, not text")
    if reduction == "mean":
        return _scattered_mean(data, index, updates)
    return _accumulated(_REDUCTIONS[reduction], data, index, updates)


def _accumulated(ufunc: np.ufunc, data: Array, index: tuple[Array, ...], updates: Array) -> Array:
    result = widened(data).copy()
    if updates.size:
        # `at` is many times faster on vectors than on anything else.
        width = math.prod(data.shape[len(index) :])
        offsets = flat_offsets(data.shape, index)
        if width > 1:
            offsets = np.add.outer(offsets, np.arange(width))
        ufunc.at(result.ravel(), offsets.ravel(), widened(updates).ravel())
    return result.astype(data.dtype, copy=False)


def _scattered_mean(data: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """Sums are held in a type that they cannot overflow."""
    counts = np.ones(data.shape[: len(index)] + (1,) * (data.ndim - len(index)), np.int64)
    np.add.at(counts, index, 1)
    if dtypes.is_float(data.dtype):
        wide = np.longdouble if data.itemsize == 8 else np.float64
        sums = _accumulated(np.add, data.astype(wide), index, updates.astype(wide))
        return (sums / counts).astype(data.dtype)
    if not dtypes.is_integer(data.dtype):
        raise OperatorError(f"a mean needs numbers, not {dtypes.name_of(data.dtype)}")
    whole = object if data.itemsize == 8 else np.int64
    sums = _accumulated(np.add, data.astype(whole), index, updates.astype(whole))
    return (sums // counts).astype(data.dtype)


def _scatter_elements_rows(site: Site, position: int, axis: int) -> int | None:
    along = axis == normalize_axis(site["axis"], site.rank(0))
    return None if along or site.shape(0)[axis] != site.shape(1)[axis] else axis


@op("Scatter", since=9, shape=like_input, rows=_scatter_elements_rows)
@op("ScatterElements", since=11, shape=like_input, rows=_scatter_elements_rows)
def scatter_elements(
    data: Array, indices: Array, updates: Array, /, *, axis: int = 0, reduction: _Reduction = "none"
) -> Array:
    _require_updates(data, updates, indices.shape)
    return _scattered(data, element_index(data, indices, axis), updates, reduction)


def _scatter_nd_rows(site: Site, position: int, axis: int) -> int | None:
    """Only the axes past the indexed ones are kept apart."""
    (indexed,) = static(site.shape(1)[-1:])
    aligned = axis + site.rank(0) - site.rank(position)
    return aligned if position != 1 and aligned >= indexed else None


@op("ScatterND", since=11, shape=like_input, rows=_scatter_nd_rows)
def scatter_nd(
    data: Array, indices: Array, updates: Array, /, *, reduction: _Reduction = "none"
) -> Array:
    index = tuple_index(data, indices)
    _require_updates(data, updates, indices.shape[:-1] + data.shape[len(index) :])
    if index:
        return _scattered(data, index, updates, reduction)
    everywhere = np.zeros(indices.shape[:-1], np.int64)
    return _scattered(data[None], (everywhere,), updates, reduction)[0, ...]


def _tensor_scatter_rows(site: Site, position: int, axis: int) -> int | None:
    return None if axis == normalize_axis(site["axis"], site.rank(0)) else axis


@op("TensorScatter", since=24, shape=like_input, rows=_tensor_scatter_rows)
def tensor_scatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    /,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise OperatorError("axis must not be 0, which is the batch")
    batch, capacity = cache.shape[0], cache.shape[axis]
    length = min(update.shape[axis], capacity) if update.ndim == cache.ndim else capacity
    _require_updates(cache, update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]))
    if write_indices is None:
        write_indices = np.zeros(batch, np.int64)
    if write_indices.shape != (batch,):
        raise OperatorError(f"write_indices has shape {list(write_indices.shape)}, not [{batch}]")
    for start in integers(write_indices, "write_indices"):
        if start < 0 or (mode == "linear" and start + length > capacity):
            raise OperatorError(f"{length} steps from {start} do not fit a cache of {capacity}")
    result = cache.copy()
    if update.size:
        steps = (write_indices[:, None] % capacity + np.arange(length)) % capacity
        result.swapaxes(1, axis)[np.arange(batch)[:, None], steps] = update.swapaxes(1, axis)
    return result
