"""Reading elements by index."""

import math

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import (
    along,
    not_integers,
    require_indices,
    require_min_rank,
)
from tenserve_engine.ops.tensor.shared_rules import moves_elements, replaced, static
from tenserve_engine.ops.tensor.strided import without_repeats

_WORTH_FLATTENING = 8192


def _gather_rows(site: Site, position: int, axis: int) -> int | None:
    gathered = normalize_axis(site["axis"], site.rank(0))
    if position:
        return gathered + axis
    if axis == gathered:
        return None
    return axis if axis < gathered else axis + site.rank(1) - 1


@op(
    "Gather",
    shape=lambda site: replaced(site.shape(0), site["axis"], *site.shape(1)),
    values=moves_elements,
    rows=_gather_rows,
    looks_up=True,
)
def gather(data: Array, indices: Array, /, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    if indices.dtype.kind not in "iu":
        raise not_integers(indices, "indices")
    if not data.size:
        require_indices(indices, axis, data.shape[axis])
    try:
        if not indices.ndim:
            return along(data, axis, indices.item())
        # `take` is the quicker, but first copies all of any other table.
        if data.flags.aligned and data.flags.c_contiguous:
            return data.take(indices, axis)
        return along(data, axis, indices)
    except IndexError:
        require_indices(indices, axis, data.shape[axis])
        raise


def element_index(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The numpy index of what GatherElements reads and ScatterElements writes."""
    axis = normalize_axis(axis, data.ndim)
    others = (other for other in range(data.ndim) if other != axis)
    if indices.ndim != data.ndim or any(indices.shape[a] > data.shape[a] for a in others):
        raise OperatorError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}: "
            f"they need the same rank, and may be larger only on axis {axis}"
        )
    require_indices(without_repeats(indices), axis, data.shape[axis])
    if not indices.size:
        return (indices,) * data.ndim
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def flat_offsets(shape: tuple[int, ...], index: tuple[Array, ...]) -> Array:
    """Where the elements or slices that a checked index names begin, in row-major order."""
    terms = []
    for axis, positions in enumerate(index):
        distinct = without_repeats(positions).astype(np.intp)
        if distinct.min(initial=0) < 0:
            distinct[distinct < 0] += shape[axis]
        distinct *= math.prod(shape[axis + 1 :])
        terms.append(distinct)
    first, *others = sorted(terms, key=np.size)
    return np.broadcast_to(sum(others, first), np.broadcast_shapes(*(i.shape for i in index)))


def _gather_elements_rows(site: Site, position: int, axis: int) -> int | None:
    if axis == normalize_axis(site["axis"], site.rank(0)):
        return axis if position else None
    return axis if site.shape(0)[axis] == site.shape(1)[axis] else None


@op(
    "GatherElements",
    since=11,
    shape=lambda site: site.shape(1),
    rows=_gather_elements_rows,
    looks_up=True,
)
def gather_elements(data: Array, indices: Array, /, *, axis: int = 0) -> Array:
    index = element_index(data, indices, axis)
    if indices.size < _WORTH_FLATTENING or not (data.flags.c_contiguous and data.flags.aligned):
        return data[index]
    return data.take(flat_offsets(data.shape, index))


def tuple_index(data: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """The numpy index of what GatherND reads and ScatterND writes."""
    require_min_rank(indices, 1, "indices")
    if not 0 <= batch_dims < min(indices.ndim, data.ndim):
        raise OperatorError(f"batch_dims is {batch_dims}, but must be below both inputs' ranks")
    if (
        batch_dims + indices.shape[-1] > data.ndim
        or indices.shape[:batch_dims] != data.shape[:batch_dims]
    ):
        raise OperatorError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)} "
            f"with {batch_dims} batch axes"
        )
    columns = [indices[..., column] for column in range(indices.shape[-1])]
    for axis, column in enumerate(columns, batch_dims):
        require_indices(column, axis, data.shape[axis])
    if not batch_dims or not indices.size:
        return (*columns[:1] * batch_dims, *columns)
    return (*np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *columns)


def _first_whole_axis(site: Site) -> int:
    """The first axis of the data that GatherND neither batches over nor indexes."""
    return int(site["batch_dims"]) + static(site.shape(1)[-1:])[0]


def _gather_nd_shape(site: Site) -> Shape:
    return site.shape(1)[:-1] + site.shape(0)[_first_whole_axis(site) :]


def _gather_nd_rows(site: Site, position: int, axis: int) -> int | None:
    if position:
        return axis if axis < site.rank(1) - 1 else None
    if axis < site["batch_dims"]:
        return axis
    past = axis - _first_whole_axis(site)
    return site.rank(1) - 1 + past if past >= 0 else None


@op("GatherND", since=11, shape=_gather_nd_shape, rows=_gather_nd_rows, looks_up=True)
def gather_nd(data: Array, indices: Array, /, *, batch_dims: int = 0) -> Array:
    index = tuple_index(data, indices, batch_dims)
    if not indices.shape[-1]:
        raise OperatorError("the last axis of indices is empty, so they name no position")
    return along(data, 0, *index)
