"""Which input pixels each resized pixel reads, and with what weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dtypes
from tenserve_engine.ops import budget
from tenserve_engine.ops.tensor.operands import require_choice

_BLOCK_ELEMENTS = 1 << 17
_LONGEST_CACHED_AXIS = 8192
# A coordinate this near to halfway between two pixels is there, but for rounding.
_TIE = 1e-6


class Stretch(NamedTuple):
    """How one axis is resized. `start` and `end` are the fractions of it that a crop keeps."""

    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    @property
    def changes(self) -> bool:
        return self != (self.old, self.old, 1, 0, 1)


def _half_pixel(i: Array, s: Stretch) -> Array:
    return (i + 0.5) / s.scale - 0.5


def _symmetric(i: Array, s: Stretch) -> Array:
    kept = s.new / (i.dtype.type(s.scale) * s.old)
    source: Array = s.old / 2 * (1 - kept) + (i + 0.5) / s.scale - 0.5
    return source


def _cropped(i: Array, s: Stretch) -> Array:
    start, end = i.dtype.type(s.start), i.dtype.type(s.end)
    if s.new == 1:
        return np.full_like(i, 0.5 * (start + end) * (s.old - 1))
    source: Array = start * (s.old - 1) + i * (end - start) * (s.old - 1) / (s.new - 1)
    return source


_COORDINATES: dict[str, Callable[[Array, Stretch], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda i, s: _half_pixel(i, s) if s.new > 1 else i,
    "align_corners": lambda i, s: i * (s.old - 1) / max(1, s.new - 1),
    "asymmetric": lambda i, s: i / s.scale,
    "tf_half_pixel_for_nn": lambda i, s: (i + 0.5) / s.scale,
    "tf_crop_and_resize": _cropped,
}

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5 - _TIE),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


class _Taps(NamedTuple):
    """Pixels and weights, each [tap, output pixel]; nearest neighbours have no weights."""

    pixels: Array
    weights: Array | None
    outside: Array | None


@dataclass(frozen=True)
class Filter:
    mode: str
    coordinates: str
    rounding: str | None
    """None is the rule before opset 11: down when enlarging and up when shrinking."""
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        require_choice("coordinate_transformation_mode", self.coordinates, _COORDINATES)
        if self.rounding is not None:
            require_choice("nearest_mode", self.rounding, _ROUNDINGS)

    @property
    def crops(self) -> bool:
        return self.coordinates == "tf_crop_and_resize"

    def resample(self, x: Array, stretches: Mapping[int, Stretch]) -> Array:
        changed = {axis: s for axis, s in stretches.items() if s.changes}
        shape = [changed[axis].new if axis in changed else n for axis, n in enumerate(x.shape)]
        if not changed:
            return x
        if 0 in shape:
            return np.empty(shape, x.dtype)
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        order = list(range(x.ndim)) if x.flags.c_contiguous else order
        y = x.transpose(order).astype(self._working_dtype(x.dtype), copy=False)
        # Gathering along inner axes is the slow part, so it is done while the image is smallest.
        steps = [(order.index(axis), stretch) for axis, stretch in changed.items()]
        steps.sort(key=lambda step: (1, -step[0]) if step[1].new > step[1].old else (0, step[0]))
        outside = []
        for axis, stretch in steps:
            taps = self.taps(stretch, y.dtype)
            y = _resample_axis(y, axis, taps)
            if taps.outside is not None:
                outside.append((slice(None),) * axis + (taps.outside,))
        for region in outside:
            y[region] = self.extrapolation
        if y.dtype != x.dtype and dtypes.is_integer(x.dtype):
            limits = np.iinfo(x.dtype)
            y = np.rint(y).clip(limits.min, limits.max)
        return y.astype(x.dtype, copy=False).transpose(np.argsort(order))

    def taps(self, stretch: Stretch, dtype: DType) -> _Taps:
        find = _cached_taps if stretch.new + stretch.old <= _LONGEST_CACHED_AXIS else _taps
        return find(self, stretch, dtype)

    def _working_dtype(self, dtype: DType) -> DType:
        if self.mode == "nearest":
            return dtype
        if dtype.kind in "bO":
            raise OperatorError(f"{dtypes.name_of(dtype)} can only be resized in mode 'nearest'")
        return dtypes.FLOAT32 if dtype.itemsize < 4 else np.result_type(dtype, np.float32)


def _taps(rule: Filter, stretch: Stretch, dtype: DType) -> _Taps:
    # Ties between neighbours fall as they do in the engines that models were checked on: float32.
    precision = np.float32 if rule.mode == "nearest" or rule.crops else np.float64
    source = _COORDINATES[rule.coordinates](np.arange(stretch.new, dtype=precision), stretch)
    last = stretch.old - 1
    outside = ~((source >= 0) & (source <= last)) if rule.crops else None
    if rule.mode == "nearest":
        rounding = rule.rounding or ("ceil" if stretch.scale < 1 else "floor")
        return _Taps(
            _ROUNDINGS[rounding](source)[None].astype(np.intp).clip(0, last), None, outside
        )
    sharpness = min(stretch.scale, 1) if rule.antialias else 1
    if rule.mode == "linear" and sharpness == 1:
        source = source.clip(0, last)
    reach = math.ceil((1 if rule.mode == "linear" else 2) / sharpness)
    budget.reserve(2 * reach * source.nbytes)
    pixels = np.floor(source) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(pixels - source) * sharpness
    linear = rule.mode == "linear"
    weights = np.maximum(1 - distance, 0) if linear else cubic_weight(distance, rule.cubic_a)
    if rule.exclude_outside:
        weights[(pixels < 0) | (pixels > last)] = 0
    weights /= weights.sum(0)
    return _Taps(pixels.astype(np.intp).clip(0, last), weights.astype(dtype), outside)


_cached_taps = lru_cache(maxsize=128)(_taps)


def _resample_axis(x: Array, axis: int, taps: _Taps) -> Array:
    new = taps.pixels.shape[1]
    source = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    y = np.empty((len(source), new, source.shape[2]), x.dtype)
    if taps.weights is None:
        source.take(taps.pixels[0], 1, y, "clip")
    else:
        source = np.require(source, requirements=["C", "A"])
        outer, inner = max(1, _BLOCK_ELEMENTS // y[0].size), max(1, _BLOCK_ELEMENTS // y.shape[2])
        for i in range(0, len(y), outer):
            for j in budget.interruptible(range(0, new, inner)):
                pixels, weights = taps.pixels[:, j : j + inner], taps.weights[:, j : j + inner]
                _blend(source[i : i + outer], pixels, weights, y[i : i + outer, j : j + inner])
    return y.reshape(*x.shape[:axis], new, *x.shape[axis + 1 :])


def _blend(source: Array, pixels: Array, weights: Array, out: Array) -> None:
    # The indices are in range; any mode but the default spares numpy a buffer.
    source.take(pixels[0], 1, out, "clip")
    out *= weights[0, :, None]
    term = np.empty_like(out)
    for tap in budget.interruptible(range(1, len(pixels))):
        source.take(pixels[tap], 1, term, "clip")
        term *= weights[tap, :, None]
        out += term
