"""Operators whose output sizes depend on the values of their inputs."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dims
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import off_axis, replaced


@op("NonZero", since=9, shape=lambda site: (site.rank(0), None))
def non_zero(x: Array, /) -> Array:
    found = x.astype(bool, copy=False)
    count = int(np.count_nonzero(found))
    reserve(x.ndim * count * 8)
    return np.array(found.nonzero() if x.ndim else (), np.int64).reshape(x.ndim, count)


def _compress_shape(site: Site) -> PartialShape:
    mask = site.value(1).constant
    count = None if mask is None else int(np.count_nonzero(mask))
    return (count,) if site["axis"] is None else replaced(site.shape(0), site["axis"], count)


def _compress_rows(site: Site, position: int, axis: int) -> int | tuple[int | None, ...] | None:
    return None if site["axis"] is None else off_axis(site, position, axis)


@op("Compress", since=9, shape=_compress_shape, rows=_compress_rows)
def compress(x: Array, condition: Array, /, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise OperatorError(f"the condition must have 1 axis, not shape {list(condition.shape)}")
    size = x.size if axis is None else x.shape[normalize_axis(axis, x.ndim)]
    if condition[size:].any():
        raise OperatorError(f"the condition selects past the last of {size} slices")
    return x.compress(condition[:size], axis)


def _unique_shape(site: Site) -> list[PartialShape | None]:
    shape, axis, count = site.shape(0), site["axis"], dims.unknown()
    if axis is None:
        return [(count,), (count,), (dims.product(shape),), (count,)]
    return [replaced(shape, axis, count), (count,), (shape[axis],), (count,)]


def _ranked_slices(x: Array, axis: int) -> Array:
    """For each slice along the axis, its place among the distinct slices in ascending order."""
    if not x.size:
        return np.zeros(x.shape[axis], np.int64)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    rows = np.moveaxis(ranks, axis, 0).reshape(x.shape[axis], -1)
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()


@op("Unique", since=11, shape=_unique_shape)
def unique(
    x: Array, /, *, axis: int | None = None, sorted: int = 1
) -> tuple[Array, Array, Array, Array]:
    keys = widened(x)
    keys = keys.ravel() if axis is None else _ranked_slices(keys, normalize_axis(axis, x.ndim))
    _, firsts, inverse, counts = np.unique(keys, True, True, True)
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse, counts
