"""Operators that read an image at arbitrary coordinates."""

import itertools
import math
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.sizes import Ints, runs
from tenserve_engine.ops import batch_rules, budget
from tenserve_engine.ops.batch_rules import batch_first
from tenserve_engine.ops.nn.convolution import Convolution, convolved_shape, with_bias
from tenserve_engine.ops.nn.vision.resampling import cubic_weight
from tenserve_engine.ops.nn.windows import Geometry
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor import operands
from tenserve_engine.ops.tensor.operands import (
    Positive,
    require_min_rank,
    require_rank,
    require_shape,
)
from tenserve_engine.ops.tensor.precision import as_float, widened

_BLOCK_ELEMENTS = 1 << 17
# Far outside any image, and still exact as an index.
_FAR = 2.0**30

_Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "cubic", "bicubic"]
_Padding: TypeAlias = Literal["zeros", "border", "reflection"]


class _Sampler(NamedTuple):
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False

    def sample(self, x: Array, coordinates: Array) -> Array:
        """From [image, channel, *sizes] and [axis, image, point] to [image, point, channel]."""
        batch, channels, *sizes = x.shape
        area, points = math.prod(sizes), coordinates.shape[2]
        y = np.zeros((batch * points, channels), x.dtype)
        if not x.size:
            return y.reshape(batch, points, channels)
        # A row for each pixel, and a last one of zeros for all that is outside.
        table = np.zeros((batch * area + 1, channels), x.dtype)
        table[:-1].reshape(batch, *sizes, channels)[...] = np.moveaxis(x, 1, -1)
        flat = coordinates.reshape(len(sizes), -1)
        for block in budget.interruptible(
            runs(len(y), max(_BLOCK_ELEMENTS // max(channels, 8), 256))
        ):
            origins = np.arange(block.start, block.stop) // points * area
            taps = [
                self._taps(flat[axis, block], size, math.prod(sizes[axis + 1 :]), len(table))
                for axis, size in enumerate(sizes)
            ]
            for corner in itertools.product(*taps):
                offsets, weights = zip(*corner, strict=True)
                pixels = table.take(sum(offsets, origins), 0, mode="clip")
                pixels *= reduce(np.multiply, weights)[:, None]
                y[block] += pixels
        return y.reshape(batch, points, channels)

    def _taps(self, at: Array, size: int, step: int, outside: int) -> list[tuple[Array, Array]]:
        """Along one axis, the offset in the table and the weight of each neighbour."""
        at = at.clip(-_FAR, _FAR)
        base = np.rint(at) if self.mode == "nearest" else np.floor(at)
        fraction, index = at - base, np.nan_to_num(base).astype(np.int64)
        if self.mode == "nearest":
            weights = {0: np.ones_like(at)}
        elif self.mode == "linear":
            weights = {0: 1 - fraction, 1: fraction}
        else:
            weights = {i: cubic_weight(np.abs(fraction - i), -0.75) for i in range(-1, 3)}
        return [(self._offsets(index + i, size, step, outside), w) for i, w in weights.items()]

    def _offsets(self, index: Array, size: int, step: int, outside: int) -> Array:
        if self.padding == "zeros":
            return np.where((index >= 0) & (index < size), index * step, outside)
        if self.padding == "reflection" and size > 1:
            period = 2 * (size - self.align_corners)
            index = index % period
            index = np.minimum(index, period - index - (not self.align_corners))
        offsets: Array = index.clip(0, size - 1) * step
        return offsets


def _sampled_shape(site: Site) -> Shape:
    return *site.shape(0)[:2], *site.shape(1)[1:-1]


@op("GridSample", since=20, shape=_sampled_shape, rows=batch_first(0, 1))
def grid_sample(
    x: Array,
    grid: Array,
    /,
    *,
    align_corners: int = 0,
    mode: _Mode = "linear",
    padding_mode: _Padding = "zeros",
) -> Array:
    require_min_rank(x, 3)
    require_rank("the grid", grid, x.ndim)
    require_shape("the grid", grid, len(x), *grid.shape[1:-1], x.ndim - 2)
    points = widened(grid).reshape(len(x), math.prod(grid.shape[1:-1]), x.ndim - 2)
    unit = np.ascontiguousarray(np.moveaxis(points, 2, 0)[::-1]) + 1
    sizes = np.array(x.shape[2:], unit.dtype)[:, None, None]
    coordinates = unit / 2 * (sizes - 1) if align_corners else (unit * sizes - 1) / 2
    sampler = _Sampler(mode.removeprefix("bi"), padding_mode, bool(align_corners))
    y = sampler.sample(x if x.dtype.char in "fd" else as_float(x), coordinates)
    return np.moveaxis(y.reshape(*grid.shape[:-1], x.shape[1]), -1, 1).astype(x.dtype, copy=False)


@op("GridSample", since=16, until=19, shape=_sampled_shape, rows=batch_first(0, 1))
def grid_sample_2d(
    x: Array,
    grid: Array,
    /,
    *,
    align_corners: int = 0,
    mode: _Mode = "bilinear",
    padding_mode: _Padding = "zeros",
) -> Array:
    """Before opset 20 the modes are named for two dimensions, and `bilinear` is the default."""
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


def _affine_shape(site: Site) -> Shape:
    batch, _, *sizes = site.dims(1)
    return batch, *sizes, len(sizes)


@op("AffineGrid", since=20, shape=_affine_shape, rows=batch_rules.first_axis)
def affine_grid(theta: Array, size: Array, /, *, align_corners: int = 0) -> Array:
    batch, _, *sizes = operands.sizes(size, "size")
    rank = len(sizes)
    require_shape("theta", theta, batch, rank, rank + 1)
    budget.reserve(batch * math.prod(sizes) * rank * theta.itemsize)
    matrices = widened(theta).reshape(batch, *(1,) * rank, rank, rank + 1)
    grid = matrices[..., rank]
    for axis, count in enumerate(sizes):
        edge = 1 if align_corners else 1 - 1 / max(1, count)
        steps = np.linspace(-edge, edge, count, dtype=grid.dtype)
        grid = grid + matrices[..., rank - 1 - axis] * steps.reshape(count, *(1,) * (rank - axis))
    return grid.astype(theta.dtype, copy=False)


@op("DeformConv", since=19, shape=convolved_shape, rows=batch_first(0, 2, 4), slides=True)
def deform_conv(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    /,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: Positive = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    convolution = Convolution(
        dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )
    geometry = convolution.geometry(x, weight)
    batch, channels, *sizes = x.shape
    if channels % offset_group:
        raise OperatorError(f"{channels} channels do not divide into {offset_group} offset groups")
    rank, taps, count = len(sizes), math.prod(geometry.kernel), math.prod(geometry.windows)
    require_shape("the offset", offsets, batch, offset_group * taps * rank, *geometry.windows)
    if mask is not None:
        require_shape("the mask", mask, batch, offset_group * taps, *geometry.windows)
    budget.reserve(2 * channels * taps * count * max(4, x.itemsize))
    regular = _regular_coordinates(geometry).astype(widened(offsets[:0]).dtype)
    filters = widened(weight).reshape(group, len(weight) // group, weight.shape[1] * taps)
    y = np.empty((batch, group, filters.shape[1], count), filters.dtype)
    for image in budget.interruptible(range(batch)):
        shifts = widened(offsets[image]).reshape(offset_group, taps, rank, count)
        coordinates = np.moveaxis(shifts + regular, 2, 0).reshape(rank, offset_group, taps * count)
        planes = widened(x[image]).reshape(offset_group, channels // offset_group, *sizes)
        patches = _Sampler().sample(planes, coordinates)
        if mask is not None:
            patches *= widened(mask[image]).reshape(offset_group, taps * count, 1)
        y[image] = filters @ patches.mT.reshape(group, filters.shape[2], count)
    y = y.reshape(batch, len(weight), *geometry.windows)
    return with_bias(y, bias).astype(x.dtype, copy=False)


def _regular_coordinates(geometry: Geometry) -> Array:
    """Where an ordinary convolution reads, as [tap, axis, window]."""
    rank = len(geometry.image)
    taps = np.indices(geometry.kernel).reshape(rank, -1).T * geometry.dilations - geometry.before
    windows = np.indices(geometry.windows).reshape(rank, -1).T * geometry.strides
    coordinates: Array = taps[:, :, None] + windows.T
    return coordinates
