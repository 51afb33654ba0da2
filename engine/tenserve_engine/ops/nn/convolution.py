"""Convolutions, as matrix products over patches that are gathered a block at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dims
from tenserve_engine.ir.sizes import Ints, runs
from tenserve_engine.ops import batch_rules, budget
from tenserve_engine.ops.nn.windows import Geometry, TransposedWindow, Window
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site, Unknown
from tenserve_engine.ops.tensor.operands import per_channel, positive, require_rank, require_shape
from tenserve_engine.ops.tensor.precision import widened

# A block of patches should stay in cache, yet be wide enough to repay BLAS's packing of weights.
_BLOCK_ELEMENTS = 1 << 18
_MIN_BLOCK_COLUMNS = 1024
_SCATTER_ELEMENTS = 1 << 22


def _kernel_of(site: Site, weight: int) -> Ints:
    sizes = site.attributes.get("kernel_shape") or site.shape(weight)[2:]
    kernel = tuple(size for size in sizes if isinstance(size, int))
    if len(kernel) != len(sizes):
        raise Unknown
    return kernel


def convolved_shape(site: Site, weight: int = 1) -> Shape:
    if site.value(0).shape is None:  # As after a branch, but the weight still shows the rank.
        channels, _, *kernel = site.shape(weight)
        return dims.unknown(), channels, *(dims.unknown() for _ in kernel)
    batch, _, *sizes = site.shape(0)
    outputs = Window.of(site.attributes).output_sizes(tuple(sizes), _kernel_of(site, weight))
    return batch, site.shape(weight)[0], *outputs


class Convolution:
    """The attributes and arithmetic that every kind of forward convolution shares."""

    def __init__(
        self,
        *,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.group = positive("group", group)
        self.window = Window.of(locals())

    def geometry(self, x: Array, weight: Array) -> Geometry:
        return _plan(self, x.shape, weight.shape, x.itemsize).geometry

    def convolve(self, x: Array, weight: Array) -> Array:
        geometry, shape, count, read = _plan(self, x.shape, weight.shape, x.itemsize)
        if not (x.size and weight.size):
            return np.zeros(shape, x.dtype)
        batch, group = len(x), self.group
        filters = weight.reshape(group, len(weight) // group, -1)
        depth = filters.shape[2]
        if read is None:
            return (filters @ x.reshape(batch, group, depth, count)).reshape(shape)
        patches = read(x)
        if batch == 1 and patches.size <= _BLOCK_ELEMENTS:
            return (filters @ patches.copy().reshape(group, depth, count)).reshape(shape)
        y = np.empty((batch, group, filters.shape[1], count), x.dtype)
        line = count // geometry.windows[0]
        kernel_axes = (slice(None),) * (1 + len(geometry.kernel))
        for images, groups, lines in budget.interruptible(_blocks(y.shape, depth, line)):
            block = patches[groups, *kernel_axes, images, lines]
            budget.reserve(block.nbytes)
            columns = block.copy().reshape(len(block), depth, -1)
            target = y[images, groups, :, lines.start * line : lines.stop * line]
            if len(target) == 1:
                np.matmul(filters[groups], columns, out=target[0])
            else:
                target = target.transpose(1, 2, 0, 3)
                target[...] = (filters[groups] @ columns).reshape(target.shape)
        return y.reshape(shape)


@op("Conv", shape=convolved_shape, rows=batch_rules.first_axis, slides=True)
class Conv(Convolution):
    def __call__(self, x: Array, weight: Array, bias: Array | None = None, /) -> Array:
        return with_bias(self.convolve(widened(x), widened(weight)), bias).astype(
            x.dtype, copy=False
        )


def with_bias(y: Array, bias: Array | None) -> Array:
    """Adds a bias for each channel to `y`, in place."""
    if bias is not None:
        y += per_channel("the bias", widened(bias), y)
    return y


def _require_fit(x: Ints, weight: Ints, group: int, *, transposed: bool = False) -> None:
    if not len(x) == len(weight) > 2:
        raise OperatorError(
            f"the input has shape {list(x)} and the weight {list(weight)}; "
            "they must have the same number of axes, and at least 3"
        )
    if x[1] != (weight[0] if transposed else weight[1] * group) or weight[0] % group:
        raise OperatorError(
            f"an input with {x[1]} channels does not fit a weight of shape {list(weight)} "
            f"with group={group}"
        )


class _Plan(NamedTuple):
    geometry: Geometry
    output_shape: Ints
    window_count: int
    read_patches: Callable[[Array], Array] | None
    """None where each pixel is its own patch."""


@lru_cache(maxsize=2048)
def _plan(convolution: Convolution, x: Ints, weight: Ints, itemsize: int) -> _Plan:
    """All that follows from shapes alone, which would be most of a small convolution's time."""
    _require_fit(x, weight, convolution.group)
    geometry = convolution.window.over(x[2:], weight[2:])
    pointwise = geometry.extent == geometry.windows == geometry.image and not any(geometry.before)
    read = None if pointwise else _patch_reader(geometry, x[:2], convolution.group, itemsize)
    return _Plan(geometry, (x[0], weight[0], *geometry.windows), math.prod(geometry.windows), read)


def _patch_reader(
    geometry: Geometry, leading: Ints, group: int, itemsize: int
) -> Callable[[Array], Array]:
    """Views an input as [group, channel, *kernel, image, *windows], after padding it."""
    axes = list(zip(geometry.image, geometry.before, geometry.extent, strict=True))
    padded = (*leading, *(max(before + size, extent) for size, before, extent in axes))
    inside: Any = (..., *(slice(before, before + size) for size, before, _ in axes))
    image, channel, *steps = (itemsize * math.prod(padded[i + 1 :]) for i in range(len(padded)))
    batch, channels = leading[0], leading[1] // group
    shape = (group, channels, *geometry.kernel, batch, *geometry.windows)
    strides = (
        channel * channels,
        channel,
        *(step * dilation for step, dilation in zip(steps, geometry.dilations, strict=True)),
        image,
        *(step * stride for step, stride in zip(steps, geometry.strides, strict=True)),
    )

    def read(x: Array) -> Array:
        if x.shape == padded:
            return np.ndarray(shape, x.dtype, np.ascontiguousarray(x), 0, strides)
        budget.reserve(batch * image)
        buffer = np.zeros(padded, x.dtype)
        buffer[inside] = x
        return np.ndarray(shape, x.dtype, buffer, 0, strides)

    return read


def _blocks(shape: Ints, depth: int, line: int) -> Iterator[tuple[slice, ...]]:
    """Images, groups and lines of the output, in blocks whose patches are of a good size."""
    batch, group, filters, count = shape
    columns = max(_BLOCK_ELEMENTS // depth, _MIN_BLOCK_COLUMNS)
    images = max(1, columns // count) if filters > 1 else 1
    groups = max(1, _BLOCK_ELEMENTS // (depth * count * min(images, batch)))
    lines = max(1, columns // line)
    return itertools.product(runs(batch, images), runs(group, groups), runs(count // line, lines))


def _transposed_shape(site: Site) -> Shape:
    batch, _, *sizes = site.shape(0)
    outputs = TransposedWindow.of(site.attributes).output_sizes(tuple(sizes), _kernel_of(site, 1))
    return batch, site.shape(1)[1] * site["group"], *outputs


@op("ConvTranspose", shape=_transposed_shape, rows=batch_rules.first_axis, slides=True)
class ConvTranspose:
    def __init__(
        self,
        *,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        output_padding: Ints = (),
        output_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.group = positive("group", group)
        self.window = TransposedWindow.of(locals())

    def __call__(self, x: Array, weight: Array, bias: Array | None = None, /) -> Array:
        _require_fit(x.shape, weight.shape, self.group, transposed=True)
        geometry = self.window.over(x.shape[2:], weight.shape[2:])
        batch, group, made = len(x), self.group, weight.shape[1]
        depth, count = len(weight) // group, math.prod(geometry.windows)
        taps = math.prod(geometry.kernel)
        pixels = widened(x).reshape(batch, group, depth, count)
        filters = widened(weight).reshape(group, depth, made * taps).swapaxes(1, 2)
        y = np.zeros((batch, group, made, *geometry.image), pixels.dtype)
        fitting = _SCATTER_ELEMENTS // max(1, group * taps * count)
        budget.reserve(group * taps * count * y.itemsize)
        blocks = itertools.product(runs(batch, fitting // max(1, made)), runs(made, fitting))
        for images, channels in budget.interruptible(blocks):
            target = y[images, :, channels]
            patches = filters[:, channels.start * taps : channels.stop * taps] @ pixels[images]
            _add_patches(target, patches, geometry)
        y = y.reshape(batch, group * made, *geometry.image)
        return with_bias(y, bias).astype(x.dtype, copy=False)


def _add_patches(image: Array, patches: Array, geometry: Geometry) -> None:
    leading = image.shape[: -len(geometry.image)]
    patches = patches.reshape(*leading, *geometry.kernel, *geometry.windows)
    for position, windows, pixels in budget.interruptible(geometry.taps()):
        target = image[..., *pixels]
        target += patches[..., *position, *windows]


def _folded_shape(site: Site) -> Shape:
    batch, depth, _ = site.shape(0)
    return batch, depth // math.prod(site.ints(2)), *site.dims(1)


@op("Col2Im", since=18, shape=_folded_shape, rows=batch_rules.first_axis)
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    /,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    require_rank("the input", x, 3)
    window = Window(dilations=dilations, pads=pads, strides=strides)
    geometry = window.over(tuple(image_shape.ravel().tolist()), tuple(block_shape.ravel().tolist()))
    taps = math.prod(geometry.kernel)
    channels = x.shape[1] // taps
    require_shape("the input", x, len(x), channels * taps, math.prod(geometry.windows))
    patches = widened(x)
    y = np.zeros((len(x), channels, *geometry.image), patches.dtype)
    _add_patches(y, patches, geometry)
    return y.astype(x.dtype, copy=False)
