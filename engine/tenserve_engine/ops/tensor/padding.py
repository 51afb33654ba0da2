"""Padding and cropping."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    along,
    distinct_axes,
    integers,
    scalar,
    sizes,
)
from tenserve_engine.ops.tensor.shared_rules import Rules, dims_or_none, is_known, same_axis_except

_Amount = TypeVar("_Amount")
_Mode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]


def amounts_by_axis(
    pads: Sequence[_Amount], axes: Sequence[int] | None, rank: int
) -> list[tuple[_Amount | int, _Amount | int]]:
    """The amounts before and after, for every axis."""
    chosen = range(rank) if axes is None else distinct_axes(axes, rank)
    if len(pads) != 2 * len(chosen):
        raise OperatorError(
            f"pads {list(pads)} must have two entries for each of {len(chosen)} axes"
        )
    amounts = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    return [amounts.get(axis, (0, 0)) for axis in range(rank)]


def _amounts(site: Site) -> list[tuple[Dim | None, Dim | None]]:
    pads = dims_or_none(site, 1) if site.has(1) else site["pads"]
    return amounts_by_axis(pads, site.ints(3) if site.has(3) else None, site.rank(0))


def _pad_shape(site: Site) -> PartialShape:
    if site.has(3) and not is_known(site, 3):
        return (None,) * site.rank(0)
    return tuple(
        None if before is None or after is None else size + before + after
        for size, (before, after) in zip(site.shape(0), _amounts(site), strict=True)
    )


def _padded_axes(site: Site) -> list[int]:
    return [axis for axis, amounts in enumerate(_amounts(site)) if amounts != (0, 0)]


_PAD: Rules = {"shape": _pad_shape, "rows": same_axis_except(_padded_axes)}


def _padded(x: Array, amounts: Sequence[tuple[int, int]], mode: _Mode, fill: Any = None) -> Array:
    """Negative amounts crop, and do so first."""
    shape = [size + before + after for size, (before, after) in zip(x.shape, amounts, strict=True)]
    if min(shape, default=0) < 0:
        raise OperatorError(f"pads {list(amounts)} remove more than shape {list(x.shape)} holds")
    reserve(math.prod(shape) * x.itemsize)
    kept = along(x, 0, *(slice(max(-a, 0), b if b < 0 else None) for a, b in amounts))
    if list(kept.shape) == shape:
        return kept
    if mode != "constant" and not kept.size and 0 not in shape:
        raise OperatorError(f"mode {mode!r} cannot pad shape {list(kept.shape)}, which is empty")
    if fill is None:
        fill = "" if x.dtype == dtypes.STRING else 0
    if not kept.size:
        return np.full_like(x, fill, shape=shape)
    result = np.empty_like(x, shape=shape)
    starts = [max(before, 0) for before, _ in amounts]
    inside = [slice(start, start + size) for start, size in zip(starts, kept.shape, strict=True)]
    result[*inside] = kept
    for axis, (start, size) in enumerate(zip(starts, kept.shape, strict=True)):
        # Earlier axes are already padded, so their margins supply the corners.
        band = along(result, axis + 1, *inside[axis + 1 :])
        for low, high in ((0, start), (start + size, shape[axis])):
            if low < high:
                margin = along(band, axis, slice(low, high))
                if mode == "constant":
                    margin[...] = fill
                else:
                    sources = _sources(np.arange(low, high) - start, size, mode)
                    margin[...] = along(band, axis, start + sources)
    return result


def _sources(positions: Array, size: int, mode: _Mode) -> Array:
    """The elements that positions outside an axis take their values from."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return np.where(positions < 0, 0, size - 1)
    last = size - 1
    return np.asarray(last - abs(positions % (2 * last) - last))


@op("Pad", since=2, until=10, **_PAD)
def pad_by_attributes(
    x: Array, /, *, pads: Sequence[int], mode: _Mode = "constant", value: float = 0.0
) -> Array:
    return _padded(x, amounts_by_axis(pads, None, x.ndim), mode, value)


@op("Pad", since=11, **_PAD)
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    /,
    *,
    mode: _Mode = "constant",
) -> Array:
    chosen = None if axes is None else integers(axes, "axes")
    fill = scalar(value, "constant_value") if value is not None and value.size else None
    return _padded(x, amounts_by_axis(integers(pads, "pads"), chosen, x.ndim), mode, fill)


def _with_sizes(
    shape: Sequence[_Amount], wanted: Sequence[_Amount], axes: Sequence[int] | None
) -> list[_Amount]:
    chosen = range(len(shape)) if axes is None else distinct_axes(axes, len(shape))
    if len(wanted) != len(chosen):
        raise OperatorError(
            f"shape {list(wanted)} must have one size for each of {len(chosen)} axes"
        )
    by_axis = dict(zip(chosen, wanted, strict=True))
    return [by_axis.get(axis, size) for axis, size in enumerate(shape)]


@op(
    "CenterCropPad",
    since=18,
    shape=lambda site: tuple(_with_sizes(site.shape(0), dims_or_none(site, 1), site["axes"])),
    rows=same_axis_except(lambda site: site["axes"] or range(site.rank(0))),
)
def center_crop_pad(x: Array, shape: Array, /, *, axes: Sequence[int] | None = None) -> Array:
    amounts = []
    for size, wanted in zip(
        x.shape, _with_sizes(x.shape, sizes(shape, "shape"), axes), strict=True
    ):
        change = wanted - size
        before = change // 2 if change > 0 else -(-change // 2)
        amounts.append((before, change - before))
    return _padded(x, amounts, "constant")
