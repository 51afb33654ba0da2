"""Pooling. A window is reduced one axis at a time, in place of padding the input."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dtypes
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.nn.windows import Geometry, PoolingWindow, TransposedWindow
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_choice,
    require_min_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.strided import reduce_axes


def pooled_shape(site: Site) -> Shape:
    shape = site.shape(0)
    return *shape[:2], *PoolingWindow.of(site.attributes).output_sizes(
        shape[2:], site["kernel_shape"]
    )


def globally_pooled_shape(site: Site) -> Shape:
    return *site.shape(0)[:2], *(1,) * (site.rank(0) - 2)


def images_and_channels(site: Site, position: int, axis: int) -> int | None:
    """MaxPool's indices count across both, so with them nothing is kept apart."""
    return axis if position == 0 and axis < 2 and len(site.node.outputs) == 1 else None


def _reduce_windows(x: Array, geometry: Geometry, combine: np.ufunc, neutral: float) -> Array:
    """Gives a new array, in the memory order of `x`."""
    for axis, count in enumerate(geometry.windows):
        lead: Any = (slice(None),) * (axis + 2)
        y = np.empty_like(x, shape=(*x.shape[: axis + 2], count, *x.shape[axis + 3 :]))
        if count * 4 <= geometry.kernel[axis]:
            for window, pixels in interruptible(enumerate(_pixels_of_windows(geometry, axis))):
                combine.reduce(x[*lead, pixels], axis + 2, out=y[*lead, window], initial=neutral)
        else:
            taps = list(geometry.axis_taps[axis])
            whole = [tap for tap in interruptible(taps) if tap.windows == slice(0, count)][:2]
            sources = [x[*lead, tap.pixels] for tap in whole]
            if len(whole) == 2:
                combine(*sources, out=y)
            else:
                y[...] = sources[0] if whole else neutral
            for tap in interruptible(taps):
                if tap not in whole:
                    target = y[*lead, tap.windows]
                    combine(target, x[*lead, tap.pixels], out=target)
        x = y
    return x


def _pixels_of_windows(geometry: Geometry, axis: int) -> list[slice]:
    step = geometry.dilations[axis]
    starts = (
        i * geometry.strides[axis] - geometry.before[axis] for i in range(geometry.windows[axis])
    )
    reach = geometry.kernel[axis] * step
    return [slice(max(start, start % step), max(0, start + reach), step) for start in starts]


@op(
    "MaxPool",
    shape=pooled_shape,
    dtype=lambda site: [site.dtype(0), dtypes.INT64],
    rows=images_and_channels,
)
class MaxPool:
    def __init__(
        self,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        storage_order: int = 0,
        strides: Ints = (),
        output_count: int = 1,
    ) -> None:
        self.window = PoolingWindow.of(locals())
        require_choice("storage_order", storage_order, (0, 1))
        self.column_major = bool(storage_order)
        self.wants_indices = output_count > 1

    def __call__(self, x: Array, /) -> Array | tuple[Array, Array]:
        geometry = self.window.over(x.shape[2:], self.window.kernel_shape)
        wide = widened(x)
        y = _reduce_windows(wide, geometry, np.maximum, _lowest(wide))
        largest = y.astype(x.dtype, copy=False)
        return (largest, self._indices(wide, y, geometry)) if self.wants_indices else largest

    def _indices(self, x: Array, y: Array, geometry: Geometry) -> Array:
        area = math.prod(geometry.image)
        offsets = np.arange(area).reshape(geometry.image, order="F" if self.column_major else "C")
        indices = np.zeros(y.shape, np.int64)
        # Backwards, so that the first of equal values wins.
        for _, windows, pixels in interruptible(reversed(list(geometry.taps()))):
            candidates = x[..., *pixels]
            found = (candidates == y[..., *windows]) | (candidates != candidates)
            np.copyto(indices[..., *windows], offsets[pixels], where=found)
        planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * (x.ndim - 2))
        indices += planes * area
        return indices


def _lowest(x: Array) -> float:
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf


@op("AveragePool", since=19, shape=pooled_shape, rows=images_and_channels)
class AveragePool:
    pads_overhang = False

    def __init__(
        self,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.window = PoolingWindow.of(locals() | {"pads_overhang": self.pads_overhang})
        self.counts_padding = bool(count_include_pad)

    def __call__(self, x: Array, /) -> Array:
        geometry = self.window.over(x.shape[2:], self.window.kernel_shape)
        y = _reduce_windows(widened(x), geometry, np.add, 0)
        y /= self._divisor(geometry)
        return y.astype(x.dtype, copy=False)

    def _divisor(self, geometry: Geometry) -> Array | int:
        return math.prod(_window_sizes(geometry, self.counts_padding))


@op("AveragePool", until=18, shape=pooled_shape, rows=images_and_channels)
class EarlyAveragePool(AveragePool):
    """With `count_include_pad`, a window that is larger than the input divides by its full size."""

    pads_overhang = True


@lru_cache(maxsize=256)
def _window_sizes(geometry: Geometry, with_padding: bool) -> list[Array]:
    """How many values each window averages along each axis, shaped to broadcast together."""
    sizes = []
    for axis, count in enumerate(geometry.windows):
        low, high = 0, geometry.image[axis]
        if with_padding:
            low, high = -geometry.before[axis], high + geometry.after[axis]
        starts = np.arange(count) * geometry.strides[axis] - geometry.before[axis]
        bounds = -((starts - [[low], [high]]) // geometry.dilations[axis])
        first, stop = bounds.clip(0, geometry.kernel[axis])
        counts = np.maximum(stop - first, 1).astype(np.float32)
        distinct = counts[:1] if (counts == counts[:1]).all() else counts
        sizes.append(distinct.reshape(-1, *(1,) * (len(geometry.windows) - 1 - axis)))
    return sizes


@op("LpPool", shape=pooled_shape, rows=images_and_channels)
class LpPool:
    def __init__(
        self,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        p: float = 2,
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.window = PoolingWindow.of(locals())
        self.p = _exponent(p)

    def __call__(self, x: Array, /) -> Array:
        geometry = self.window.over(x.shape[2:], self.window.kernel_shape)
        sums = _reduce_windows(np.abs(widened(x)) ** self.p, geometry, np.add, 0)
        return (sums ** (1 / self.p)).astype(x.dtype, copy=False)


def _exponent(p: float) -> float:
    if p <= 0:
        raise OperatorError(f"p is {p}; it must be above 0")
    return p


def spatial_sum(x: Array) -> Array:
    """Sums all axes after the second, with bounded rounding error in any memory order."""
    require_min_rank(x, 2)
    total: Array = reduce_axes(np.add, x, tuple(range(2, x.ndim)), True)
    return total


@op("GlobalAveragePool", shape=globally_pooled_shape, rows=images_and_channels)
def global_average_pool(x: Array, /) -> Array:
    return (spatial_sum(widened(x)) / math.prod(x.shape[2:])).astype(x.dtype, copy=False)


@op("GlobalMaxPool", shape=globally_pooled_shape, rows=images_and_channels)
def global_max_pool(x: Array, /) -> Array:
    require_min_rank(x, 2)
    y: Array = reduce_axes(np.maximum, widened(x), tuple(range(2, x.ndim)), True, initial=-np.inf)
    return y.astype(x.dtype, copy=False)


@op("GlobalLpPool", shape=globally_pooled_shape, rows=images_and_channels)
def global_lp_pool(x: Array, /, *, p: float = 2) -> Array:
    sums = spatial_sum(np.abs(widened(x)) ** _exponent(p))
    return (sums ** (1 / p)).astype(x.dtype, copy=False)


def _unpooled_shape(site: Site) -> Shape:
    if site.has(2):
        return site.dims(2)
    window, shape = TransposedWindow.of(site.attributes), site.shape(0)
    return *shape[:2], *window.output_sizes(shape[2:], window.kernel_shape)


@op("MaxUnpool", since=9, shape=_unpooled_shape)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    /,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    require_shape("indices", indices, *x.shape)
    window = TransposedWindow(kernel_shape=kernel_shape, pads=pads, strides=strides)
    shape = (*x.shape[:2], *window.over(x.shape[2:], kernel_shape).image)
    if output_shape is not None:
        require_shape("output_shape", output_shape, x.ndim)
        shape = tuple(output_shape.tolist())
    y = np.zeros(shape, x.dtype)
    require_within("indices", indices, 0, y.size - 1)
    y.reshape(-1)[indices] = x
    return y
