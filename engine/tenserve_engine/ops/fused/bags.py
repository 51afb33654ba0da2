"""Sums, means and maxima over ragged groups of a table's rows."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dims
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import FUSED, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.gathering import gather


def _shape(site: Site) -> Shape:
    return dims.maximum(site.dims(4)[0], 0), *site.shape(0)[1:]


@op("EmbeddingBag", domain=FUSED, shape=_shape, dtype=input_dtype, looks_up=True)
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
    """Each of `count` bags has the rows that `ids[start:end]` names."""
    if count.item() > min(len(starts), len(ends)):
        raise OperatorError(f"there are too few offsets for {count.item()} bags")
    if weights is not None and len(weights) != len(ids):
        raise OperatorError(f"there are {len(weights)} weights for {len(ids)} indices")
    firsts, stops = (_clamped(x[: max(count.item(), 0)], len(ids)) for x in (starts, ends))
    sizes = np.maximum(stops - firsts, 0)
    total = int(sizes.sum())
    reserve((total + len(sizes)) * (table.shape[1] * table.itemsize + 3 * sizes.itemsize))
    offsets = sizes.cumsum() - sizes
    places = np.arange(total) + (firsts - offsets).repeat(sizes)
    rows = gather(table, ids[places])
    if weights is not None:
        rows *= weights[places, None]
    ufunc, of_nothing = (np.maximum, -np.inf) if reduction == "ReduceMax" else (np.add, 0)
    y = np.full((len(sizes), table.shape[1]), of_nothing, table.dtype)
    filled = sizes > 0
    y[filled] = ufunc.reduceat(rows, offsets[filled])
    if reduction == "ReduceMean":
        y /= np.maximum(sizes, 1)[:, None]
    return y


def _clamped(bounds: Array, size: int) -> Array:
    """The bounds as Slice reads them: negative ones count from the end, and all are clamped."""
    bounds = bounds.astype(np.int64).clip(-size, size)
    return np.where(bounds < 0, bounds + size, bounds)
