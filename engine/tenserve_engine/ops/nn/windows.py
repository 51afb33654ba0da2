"""The geometry of a window that slides over spatial axes, as in convolution and pooling.

`Window.of(attributes)` holds what a node says. `output_sizes` works on symbolic sizes, and `over`
resolves everything for concrete ones.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Dim, Shape, dims
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.tensor.operands import require_choice


class Tap(NamedTuple):
    """Along one axis, the windows in which a kernel position meets a pixel, and those pixels."""

    position: int
    windows: slice
    pixels: slice


@dataclass(frozen=True, eq=False)
class Geometry:
    """Along each axis, position k of window i lies on pixel `i*stride + k*dilation - before`.

    Whatever falls outside the image is padding. With `ceil_mode` that may reach past `after`.
    """

    image: Ints
    windows: Ints
    """How many there are: the output's sizes, or the input's for a transposed convolution."""
    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @cached_property
    def extent(self) -> Ints:
        """The sizes of the padded image that the windows cover."""
        axes = zip(self.windows, self.strides, self.kernel, self.dilations, strict=True)
        return tuple((n - 1) * stride + _span(k, dilation) for n, stride, k, dilation in axes)

    @cached_property
    def axis_taps(self) -> list[list[Tap]]:
        return [list(self._taps_along(axis)) for axis in range(len(self.image))]

    def taps(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each kernel position that meets the image, its windows and their pixels, as indices."""
        for taps in itertools.product(*self.axis_taps):
            position, windows, pixels = zip(*taps, strict=True)
            yield position, windows, pixels

    def _taps_along(self, axis: int) -> Iterator[Tap]:
        size, count, stride = self.image[axis], self.windows[axis], self.strides[axis]
        dilation, before = self.dilations[axis], self.before[axis]
        position = 0
        while position < self.kernel[axis] and (offset := position * dilation - before) < size:
            first, last = max(0, -(offset // stride)), min(count - 1, (size - 1 - offset) // stride)
            if first <= last:
                pixels = slice(first * stride + offset, last * stride + offset + 1, stride)
                yield Tap(position, slice(first, last + 1), pixels)
                position += 1
            else:
                # Skip to where the last window that is still in the padding reaches the image.
                position = max(position + 1, -((last * stride - before) // dilation))


class _Axis(NamedTuple):
    span: int
    stride: int
    dilation: int
    before: int
    after: int


@dataclass(frozen=True, kw_only=True)
class Window:
    """A node's window attributes; an empty one has its default on every axis."""

    auto_pad: str = "NOTSET"
    kernel_shape: Ints = ()
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    ceil_mode: int = 0

    def __post_init__(self) -> None:
        require_choice(
            "auto_pad", self.auto_pad or "NOTSET", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
        )
        for name, least in ("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0):
            if min(values := getattr(self, name), default=least) < least:
                raise OperatorError(f"{name} is {list(values)}; each must be at least {least}")
        if self.kernel_shape:  # It gives the rank, so the lengths of the others can be checked.
            self._axes(len(self.kernel_shape), self.kernel_shape)

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Self:
        """From a node's attributes, of which it takes those that concern it."""
        return cls(**{k: v for k, v in attributes.items() if k in cls.__dataclass_fields__})

    def output_sizes(self, sizes: Shape, kernel: Ints) -> Shape:
        return tuple(map(self._output_size, sizes, self._axes(len(sizes), kernel)))

    def over(self, sizes: Ints, kernel: Ints) -> Geometry:
        """The geometry for an input with these spatial sizes."""
        return _cached_geometry(self, sizes, kernel)

    def _resolve(self, sizes: Ints, kernel: Ints) -> Geometry:
        axes = self._axes(len(sizes), kernel)
        outputs = tuple(dims.evaluate(size, {}) for size in self.output_sizes(sizes, kernel))
        if any(map(self._is_too_small, sizes, outputs)):
            raise OperatorError(
                f"an input of spatial size {list(sizes)} is too small for a window of "
                f"{[axis.span for axis in axes]} with pads {list(self.pads)}; send a larger one"
            )
        _, strides, dilations, *_ = zip(*axes, strict=True)
        before, after = zip(*map(self._padding, sizes, outputs, axes), strict=True)
        return Geometry(sizes, outputs, kernel, strides, dilations, before, after)

    def _is_too_small(self, size: int, output: int) -> bool:
        return output < 0 or output == 0 < size

    def _output_size(self, size: Dim, axis: _Axis) -> Dim:
        if self._keeps_size:
            return (size + axis.stride - 1) // axis.stride
        room = size + axis.before + axis.after - axis.span
        if not self.ceil_mode:
            return room // axis.stride + 1
        # The last window may overhang the padding, but must not start in it.
        return dims.minimum(room + axis.stride - 1, size + axis.before - 1) // axis.stride + 1

    def _padding(self, size: int, output: int, axis: _Axis) -> tuple[int, int]:
        if self._keeps_size:
            return self._split(max(0, (output - 1) * axis.stride + axis.span - size))
        return axis.before, axis.after

    def _split(self, total: int) -> tuple[int, int]:
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    @property
    def _keeps_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def _axes(self, rank: int, kernel: Ints) -> list[_Axis]:
        if self.kernel_shape and self.kernel_shape != kernel:
            raise OperatorError(
                f"kernel_shape is {list(self.kernel_shape)} but the weight's is {list(kernel)}"
            )
        if not 0 < rank == len(kernel) or min(kernel) < 1:
            raise OperatorError(f"a kernel of {list(kernel)} does not fit {rank} spatial axes")
        strides = _sized("strides", self.strides, rank, 1)
        dilations = _sized("dilations", self.dilations, rank, 1)
        pads = _sized("pads", () if self.auto_pad == "VALID" else self.pads, 2 * rank, 0)
        spans = map(_span, kernel, dilations)
        return list(map(_Axis, spans, strides, dilations, pads[:rank], pads[rank:]))


@dataclass(frozen=True, kw_only=True)
class PoolingWindow(Window):
    """As in ONNX Runtime, an input that is less than a stride too short still gets one window."""

    pads_overhang: bool = False
    """What that window lacks counts as padding, as it does for AveragePool before opset 19."""

    def _is_too_small(self, size: int, output: int) -> bool:
        return output < 0

    def _output_size(self, size: Dim, axis: _Axis) -> Dim:
        shortest = axis.span - axis.before - axis.after
        if self._keeps_size or self.ceil_mode or axis.stride == 1 or shortest <= 1:
            return super()._output_size(size, axis)
        return dims.apply(_pooled_size, size, shortest, axis.stride)

    def _padding(self, size: int, output: int, axis: _Axis) -> tuple[int, int]:
        before, after = super()._padding(size, output, axis)
        if self.pads_overhang and not self.ceil_mode:
            after = max(after, axis.span - before - size)
        return before, after


def _pooled_size(size: int, shortest: int, stride: int) -> int:
    """The standard's formula, with the quotient rounded toward zero."""
    room = size - shortest
    return (room // stride if room >= 0 else -(-room // stride)) + 1 if size else 0


@dataclass(frozen=True, kw_only=True)
class TransposedWindow(Window):
    """Each input pixel is a window, and the image that they cover is the output."""

    output_padding: Ints = ()
    output_shape: Ints = ()

    def output_sizes(self, sizes: Shape, kernel: Ints) -> Shape:
        axes = self._axes(len(sizes), kernel)
        if self.output_shape:
            # Some exporters put the batch and the channels in front.
            spatial = self.output_shape[2 * (len(self.output_shape) == len(sizes) + 2) :]
            return _sized("output_shape", spatial, len(sizes), 0)
        return tuple(
            dims.minimum(full, size * axis.stride)
            if self._keeps_size
            else full - axis.before - axis.after
            for size, full, axis in zip(sizes, self._uncropped(sizes, axes), axes, strict=True)
        )

    def _resolve(self, sizes: Ints, kernel: Ints) -> Geometry:
        axes = self._axes(len(sizes), kernel)
        image = tuple(dims.evaluate(size, {}) for size in self.output_sizes(sizes, kernel))
        if min(image) < 1:
            raise OperatorError(
                f"an input of spatial size {list(sizes)} gives an output of {list(image)}; "
                "send a larger one"
            )
        _, strides, dilations, before, after = zip(*axes, strict=True)
        if self.output_shape or self._keeps_size:
            pairs = zip(self._uncropped(sizes, axes), image, strict=True)
            excess = (max(0, dims.evaluate(full, {}) - size) for full, size in pairs)
            before, after = zip(*map(self._split, excess), strict=True)
        return Geometry(image, sizes, kernel, strides, dilations, before, after)

    def _uncropped(self, sizes: Shape, axes: list[_Axis]) -> Shape:
        extras = _sized("output_padding", self.output_padding, len(sizes), 0)
        triples = zip(sizes, axes, extras, strict=True)
        return tuple((size - 1) * axis.stride + axis.span + extra for size, axis, extra in triples)


@lru_cache(maxsize=1024)
def _cached_geometry(window: Window, sizes: Ints, kernel: Ints) -> Geometry:
    return window._resolve(sizes, kernel)


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _sized(name: str, values: Ints, count: int, default: int) -> Ints:
    if values and len(values) != count:
        raise OperatorError(f"{name} is {list(values)}; this input needs {count} values")
    return values or (default,) * count
