"""Resize and Upsample, one axis at a time and in the input's own memory order."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, Shape, dims
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.nn.vision.resampling import Filter, Stretch
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site, Unknown
from tenserve_engine.ops.tensor.operands import distinct_axes, require_choice, require_shape

_EarlyMode: TypeAlias = Literal["nearest", "linear", "bilinear"]


def _times(size: int, numerator: int, denominator: int) -> int:
    """In float32, where 10 × 0.7 is 7 as the model's author meant, and not 6.9999999."""
    return int(np.float32(size) * np.float32(numerator / denominator))


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < 2**31:
        raise OperatorError(f"a scale of {scale} is out of range; it must be above 0")
    numerator, denominator = scale.as_integer_ratio()
    if numerator == 1 or denominator == 1:
        return size * numerator // denominator
    return dims.apply(_times, size, numerator, denominator)


def _resized_axes(axes: Ints, rank: int) -> Ints:
    return tuple(distinct_axes(axes or range(rank), rank))


def _common_scale(smallest: int, pairs: Sequence[int]) -> Fraction:
    ratios = [Fraction(new, old) for old, new in zip(pairs[::2], pairs[1::2], strict=True) if old]
    return (min if smallest else max)(ratios, default=Fraction(1))


def _in_proportion(size: int, smallest: int, *pairs: int) -> int:
    return math.floor(size * _common_scale(smallest, pairs) + Fraction(1, 2))


def _fitted(old: Shape, sizes: Shape, policy: str) -> Shape:
    if policy == "stretch":
        return sizes
    pairs = [size for pair in zip(old, sizes, strict=True) for size in pair]
    return tuple(dims.apply(_in_proportion, n, int(policy == "not_larger"), *pairs) for n in old)


def _scales_of(site: Site) -> Sequence[float]:
    if "scales" in site.attributes:
        return tuple(site["scales"])
    position = 1 if site.node.op_type == "Upsample" or site.node.version < 11 else 2
    return tuple(site.array(position).tolist())


def _has_sizes(site: Site) -> bool:
    return site.has(3) and site.value(3).shape != (0,)


def _resized_shape(site: Site) -> PartialShape:
    shape = site.shape(0)
    axes = _resized_axes(site.attributes.get("axes", ()), len(shape))
    old = tuple(shape[axis] for axis in axes)
    new: PartialShape
    try:
        if _has_sizes(site):
            new = _fitted(old, site.dims(3), site["keep_aspect_ratio_policy"])
        else:
            new = tuple(_scaled(*pair) for pair in zip(old, _scales_of(site), strict=True))
    except Unknown:
        new = (None,) * len(axes)
    changed = dict(zip(axes, new, strict=True))
    return tuple(changed.get(axis, size) for axis, size in enumerate(shape))


def _untouched_axes(site: Site, position: int, axis: int) -> int | None:
    if position:
        return None
    axes = _resized_axes(site.attributes.get("axes", ()), site.rank(0))
    if axis not in axes:
        return axis
    index = axes.index(axis)
    if site.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if not _has_sizes(site):
        return axis if _scales_of(site)[index] == 1 else None
    stretches = site["keep_aspect_ratio_policy"] == "stretch"
    return axis if stretches and site.dims(3)[index] == site.shape(0)[axis] else None


@op("Resize", since=11, shape=_resized_shape, rows=_untouched_axes)
class Resize:
    def __init__(
        self,
        *,
        antialias: int = 0,
        axes: Ints = (),
        coordinate_transformation_mode: str = "half_pixel",
        cubic_coeff_a: float = -0.75,
        exclude_outside: int = 0,
        extrapolation_value: float = 0.0,
        keep_aspect_ratio_policy: str = "stretch",
        mode: str = "nearest",
        nearest_mode: str = "round_prefer_floor",
    ) -> None:
        policies = ("stretch", "not_larger", "not_smaller")
        require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)
        self.policy = keep_aspect_ratio_policy
        self.axes = axes
        self.filter = Filter(
            mode,
            coordinate_transformation_mode,
            nearest_mode,
            cubic_coeff_a,
            bool(antialias),
            bool(exclude_outside),
            extrapolation_value,
        )

    def __call__(
        self,
        x: Array,
        roi: Array | None = None,
        scales: Array | None = None,
        sizes: Array | None = None,
        /,
    ) -> Array:
        return self.filter.resample(x, self.stretches(x.shape, roi, scales, sizes))

    def stretches(
        self,
        shape: Ints,
        roi: Array | None = None,
        scales: Array | None = None,
        sizes: Array | None = None,
    ) -> dict[int, Stretch]:
        axes = _resized_axes(self.axes, len(shape))
        old = tuple(shape[axis] for axis in axes)
        if sizes is not None and sizes.size and (scales is None or not scales.size):
            stretches = self._to_sizes(old, sizes)
        elif scales is not None and scales.size and (sizes is None or not sizes.size):
            stretches = _by_scales(old, scales)
        else:
            raise OperatorError("exactly one of scales and sizes must be given")
        if self.filter.crops and roi is not None and roi.size:
            require_shape("roi", roi, 2 * len(axes))
            regions = zip(stretches, *roi.reshape(2, -1).tolist(), strict=True)
            stretches = [s._replace(start=start, end=end) for s, start, end in regions]
        elif self.filter.antialias or all(s.old == s.new for s in stretches):
            # As in ONNX Runtime, torch and Pillow, a scale that changes no size does nothing.
            stretches = [s._replace(scale=1) if s.old == s.new else s for s in stretches]
        return dict(zip(axes, stretches, strict=True))

    def _to_sizes(self, old: Ints, sizes: Array) -> list[Stretch]:
        require_shape("sizes", sizes, len(old))
        wanted = tuple(sizes.tolist())
        if any(new < 0 or size == 0 < new for size, new in zip(old, wanted, strict=True)):
            raise OperatorError(f"axes of size {list(old)} cannot be resized to {list(wanted)}")
        pairs = list(zip(old, wanted, strict=True))
        if self.policy == "stretch":
            return [Stretch(size, new, new / size if size else 1) for size, new in pairs]
        flat, smallest = [size for pair in pairs for size in pair], self.policy == "not_larger"
        scale = float(_common_scale(smallest, flat))
        return [Stretch(size, _in_proportion(size, smallest, *flat), scale) for size in old]


def _by_scales(old: Ints, scales: Array) -> list[Stretch]:
    require_shape("scales", scales, len(old))
    pairs = zip(old, scales.tolist(), strict=True)
    return [Stretch(size, dims.evaluate(_scaled(size, s), {}), s) for size, s in pairs]


@op("Resize", since=10, until=10, shape=_resized_shape, rows=_untouched_axes)
@op("Upsample", since=9, shape=_resized_shape, rows=_untouched_axes)
def upsample(x: Array, scales: Array, /, *, mode: _EarlyMode = "nearest") -> Array:
    stretches = dict(enumerate(_by_scales(x.shape, scales)))
    if all(stretch.old == stretch.new for stretch in stretches.values()):
        return x
    return Filter(mode.removeprefix("bi"), "asymmetric", rounding=None).resample(x, stretches)


@op("Upsample", since=7, until=8, shape=_resized_shape, rows=_untouched_axes)
def upsample_by_attribute(
    x: Array, /, *, scales: tuple[float, ...], mode: _EarlyMode = "nearest"
) -> Array:
    return upsample(x, np.array(scales, np.float32), mode=mode)
