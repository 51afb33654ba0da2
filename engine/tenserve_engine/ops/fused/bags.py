"""Sums, means and maxima over ragged groups of a table's rows."""

import math

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dims
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import BUILT_IN, FUSED, NEWEST, op
from tenserve_engine.ops.rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.gathering import gather

_WITHIN_A_BAG = np.array([1])


def _shape(site: Site) -> Shape:
    return dims.maximum(site.dims(4)[0], 0), *site.shape(0)[1:]


@op("EmbeddingBag", domain=FUSED, shape=_shape, dtype=input_dtype)
def embedding_bag(
    table: Array,
    ids: Array,
    starts: Array,
    ends: Array,
    count: Array,
    weights: Array | None = None,
    /,
    *,
    reduction: str,
) -> Array:
    """Each of `count` bags has the rows that `ids[start:end]` names. Equal sizes go together."""
    if count.item() > min(len(starts), len(ends)):
        raise OperatorError(f"there are too few offsets for {count.item()} bags")
    if weights is not None and len(weights) != len(ids):
        raise OperatorError(f"there are {len(weights)} weights for {len(ids)} indices")
    firsts, stops = (_clamped(x[: max(count.item(), 0)], len(ids)) for x in (starts, ends))
    sizes = np.maximum(stops - firsts, 0)
    operator = BUILT_IN.find("", reduction, NEWEST)
    assert operator is not None
    row_bytes = math.prod(table.shape[1:]) * table.itemsize
    reserve(len(sizes) * row_bytes)
    y = np.empty((len(sizes), *table.shape[1:]), table.dtype)
    for size in np.unique(sizes).tolist():
        (bags,) = (sizes == size).nonzero()
        reserve(len(bags) * size * (row_bytes + 2 * firsts.itemsize))
        places = firsts[bags, None] + np.arange(size)
        rows = gather(table, ids[places])
        if weights is not None:
            rows *= weights[places, None]
        y[bags] = operator.function(rows, _WITHIN_A_BAG, keepdims=0)
    return y


def _clamped(bounds: Array, size: int) -> Array:
    """As Slice reads them."""
    bounds = bounds.astype(np.int64).clip(-size, size)
    return np.where(bounds < 0, bounds + size, bounds)
