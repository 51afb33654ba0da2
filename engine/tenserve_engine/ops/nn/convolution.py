"""Convolutions, as matrix products over patches that are gathered a block at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ops import budget, rows
from tenserve_engine.ops.nn.operands import per_channel, positive, require_axes, require_shape
from tenserve_engine.ops.nn.windows import Geometry, Ints, TransposedWindow, Window
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site, Unknown
from tenserve_engine.ops.tensor.operands import require_rank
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
        self.window = Window(
            auto_pad=auto_pad,
            dilations=dilations,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )

    def geometry(self, x: Array, weight: Array) -> Geometry:
        _require_channels(x, weight, weight.shape[1:2], self.group, self.group)
        return self.window.over(x.shape[2:], weight.shape[2:])

    def convolve(self, x: Array, weight: Array) -> Array:
        geometry = self.geometry(x, weight)
        batch, group = len(x), self.group
        shape = (batch, len(weight), *geometry.windows)
        if not (x.size and weight.size):
            return np.zeros(shape, x.dtype)
        filters = weight.reshape(group, len(weight) // group, -1)
        depth, count = filters.shape[2], math.prod(geometry.windows)
        if geometry.extent == geometry.windows == geometry.image and not any(geometry.before):
            return (filters @ x.reshape(batch, group, depth, count)).reshape(shape)
        patches = _patch_reader(geometry, x.shape[:2], group, x.itemsize)(x)
        if batch == 1 and patches.size <= _BLOCK_ELEMENTS:
            return (filters @ _as_columns(patches, depth)).reshape(shape)
        y = np.empty((batch, group, filters.shape[1], count), x.dtype)
        line = count // geometry.windows[0]
        kernel_axes = (slice(None),) * (1 + len(geometry.kernel))
        for images, groups, lines in _blocks(y.shape, depth, line):
            columns = _as_columns(patches[groups, *kernel_axes, images, lines], depth)
            target = y[images, groups, :, lines.start * line : lines.stop * line]
            if len(target) == 1:
                np.matmul(filters[groups], columns, out=target[0])
            else:
                target = target.transpose(1, 2, 0, 3)
                target[...] = (filters[groups] @ columns).reshape(target.shape)
        return y.reshape(shape)


@op("Conv", shape=convolved_shape, rows=rows.first_axis)
class Conv(Convolution):
    def __call__(self, x: Array, weight: Array, bias: Array | None = None, /) -> Array:
        return with_bias(self.convolve(widened(x), widened(weight)), bias).astype(
            x.dtype, copy=False
        )


def with_bias(y: Array, bias: Array | None) -> Array:
    """Adds in place."""
    if bias is not None:
        y += per_channel("the bias", widened(bias), y)
    return y


def _require_channels(x: Array, weight: Array, each: Ints, repeats: int, group: int) -> None:
    require_rank(weight, 3, "the weight")
    require_axes("the input", x, weight.ndim)
    if x.shape[1] != each[0] * repeats or len(weight) % group:
        raise OperatorError(
            f"an input with {x.shape[1]} channels does not fit a weight of shape "
            f"{list(weight.shape)} with group={group}"
        )


@lru_cache(maxsize=1024)
def _patch_reader(
    geometry: Geometry, leading: Ints, group: int, itemsize: int
) -> Callable[[Array], Array]:
    """Views an input as [group, channel, *kernel, image, *windows], after padding it."""
    axes = list(zip(geometry.image, geometry.before, geometry.extent, strict=True))
    padded = (*leading, *(max(before + size, extent) for size, before, extent in axes))
    inside = (..., *(slice(before, before + size) for size, before, _ in axes))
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


def _as_columns(patches: Array, depth: int) -> Array:
    budget.reserve(patches.nbytes)
    return np.ascontiguousarray(patches).reshape(len(patches), depth, -1)


def _blocks(shape: Ints, depth: int, line: int) -> Iterator[tuple[slice, ...]]:
    """Images, groups and lines of the output, in blocks whose patches are of a good size."""
    batch, group, filters, count = shape
    columns = max(_BLOCK_ELEMENTS // depth, _MIN_BLOCK_COLUMNS)
    images = max(1, columns // count) if filters > 1 else 1
    groups = max(1, _BLOCK_ELEMENTS // (depth * count * min(images, batch)))
    lines = max(1, columns // line)
    return itertools.product(runs(batch, images), runs(group, groups), runs(count // line, lines))


def runs(count: int, longest: int) -> list[slice]:
    """Splits a range into as few runs as possible, of about equal length."""
    parts = -(-count // max(1, longest))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _transposed_shape(site: Site) -> Shape:
    batch, _, *sizes = site.shape(0)
    outputs = TransposedWindow.of(site.attributes).output_sizes(tuple(sizes), _kernel_of(site, 1))
    return batch, site.shape(1)[1] * site["group"], *outputs


@op("ConvTranspose", shape=_transposed_shape, rows=rows.first_axis)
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
        self.window = TransposedWindow(
            auto_pad=auto_pad,
            dilations=dilations,
            kernel_shape=kernel_shape,
            output_padding=output_padding,
            output_shape=output_shape,
            pads=pads,
            strides=strides,
        )

    def __call__(self, x: Array, weight: Array, bias: Array | None = None, /) -> Array:
        _require_channels(x, weight, weight.shape[:1], 1, self.group)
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
        for images, channels in blocks:
            target = y[images, :, channels]
            patches = filters[:, channels.start * taps : channels.stop * taps] @ pixels[images]
            _add_patches(target, patches, geometry)
        y = y.reshape(batch, group * made, *geometry.image)
        return with_bias(y, bias).astype(x.dtype, copy=False)


def _add_patches(image: Array, patches: Array, geometry: Geometry) -> None:
    leading = image.shape[: -len(geometry.image)]
    patches = patches.reshape(*leading, *geometry.kernel, *geometry.windows)
    for position, windows, pixels in geometry.taps():
        target = image[..., *pixels]
        target += patches[..., *position, *windows]


def _folded_shape(site: Site) -> Shape:
    batch, depth, _ = site.shape(0)
    return batch, depth // math.prod(site.ints(2)), *site.dims(1)


@op("Col2Im", since=18, shape=_folded_shape, rows=rows.first_axis)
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
    require_axes("the input", x, 3)
    window = Window(dilations=dilations, pads=pads, strides=strides)
    geometry = window.over(tuple(image_shape.ravel().tolist()), tuple(block_shape.ravel().tolist()))
    taps = math.prod(geometry.kernel)
    channels = x.shape[1] // taps
    require_shape("the input", x, len(x), channels * taps, math.prod(geometry.windows))
    patches = widened(x)
    y = np.zeros((len(x), channels, *geometry.image), patches.dtype)
    _add_patches(y, patches, geometry)
    return y.astype(x.dtype, copy=False)
