"""Finding the largest and smallest elements along an axis."""

from collections.abc import Callable

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import integer
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import dims_or_none, off_axis, replaced

_POSITION_BITS = 31


def _position_shape(site: Site) -> PartialShape:
    return replaced(site.shape(0), site["axis"], *[1] * bool(site["keepdims"]))


def _position_rows(site: Site, position: int, axis: int) -> int | None:
    searched = normalize_axis(site["axis"], site.rank(0))
    return None if axis == searched else axis - (axis > searched and not site["keepdims"])


def _declare_search(name: str, search: Callable[..., Array]) -> None:
    @op(name, shape=_position_shape, rows=_position_rows)
    def position(
        x: Array, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        size = x.shape[normalize_axis(axis, x.ndim)]
        if not size:
            raise OperatorError(f"axis {axis} of shape {list(x.shape)} has no element to choose")
        if select_last_index:
            from_the_end = search(widened(np.flip(x, axis)), axis, keepdims=bool(keepdims))
            return np.asarray(size - 1 - from_the_end)
        return search(widened(x), axis, keepdims=bool(keepdims))


_declare_search("ArgMax", np.ndarray.argmax)
_declare_search("ArgMin", np.ndarray.argmin)


def _sort_keys(x: Array, *, largest: bool) -> Array:
    """Integers that ascend in the wanted order. NaN counts as larger than any number."""
    keys = widened(x)
    if keys.dtype.kind == "f":
        # Adding zero turns -0 into 0; flipping a negative float's other bits makes it order right.
        floats = keys + 0
        floats[np.isnan(floats)] = np.nan
        keys = floats.view(f"i{floats.itemsize}")
        keys ^= (keys >> (8 * keys.itemsize - 1)) & np.iinfo(keys.dtype).max
    return ~keys if largest else keys


def _first_in_order(keys: Array, k: int) -> Array:
    """Where the k smallest keys of the last axis are, ties going to the earlier."""
    size = keys.shape[-1]
    if keys.itemsize > 4 or size > 1 << _POSITION_BITS or not k:
        return keys.argsort(kind="stable")[..., :k]
    # With its position in its low bits every key is distinct, so unstable selection will do.
    tagged = keys.astype(np.int64, order="C")
    tagged <<= _POSITION_BITS
    tagged |= np.arange(size)
    tagged.partition(k - 1)
    return np.sort(tagged[..., :k]) & ((1 << _POSITION_BITS) - 1)


def _top_k_shape(site: Site) -> PartialShape:
    (k,) = dims_or_none(site, 1) if site.has(1) else (site["k"],)
    return replaced(site.shape(0), site["axis"], k)


def _top_k(x: Array, k: int, axis: int, *, largest: bool) -> tuple[Array, Array]:
    size = x.shape[normalize_axis(axis, x.ndim)]
    if not 0 <= k <= size:
        raise OperatorError(f"k is {k}, but must be from 0 to {size}, the size of axis {axis}")
    keys = _sort_keys(x.swapaxes(axis, -1), largest=largest)
    indices = _first_in_order(keys, k).swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices


@op("TopK", until=9, shape=_top_k_shape, rows=off_axis)
def top_k_by_attribute(x: Array, /, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return _top_k(x, k, axis, largest=True)


@op("TopK", since=10, shape=_top_k_shape, rows=off_axis)
def top_k(
    x: Array, k: Array, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Any order will do when `sorted` is off, so the result is always sorted."""
    return _top_k(x, integer(k, "k"), axis, largest=bool(largest))
