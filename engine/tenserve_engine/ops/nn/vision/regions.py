"""Operators on the boxes of object detectors."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import budget
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    Positive,
    integer,
    integers,
    positive,
    require_rank,
    require_shape,
    require_within,
    scalar,
)
from tenserve_engine.ops.tensor.precision import widened


def _require_regions(x: Array, regions: Array, images: Array, columns: int) -> None:
    require_rank("the input", x, 4)
    positive("the size of the feature map", x.shape[2] * x.shape[3])
    require_shape("rois", regions, images.size, columns)
    if not np.isfinite(widened(regions)).all():
        raise OperatorError("rois holds NaN or infinity; send finite coordinates")
    require_within("the batch index", images, 0, len(x) - 1)


def _aligned_shape(site: Site) -> Shape:
    return site.shape(1)[0], site.shape(0)[1], site["output_height"], site["output_width"]


class _Samples(NamedTuple):
    """Along one axis of a region, each bin's pixels and their bilinear weights, as [bin, tap]."""

    pixels: Array
    weights: Array

    @classmethod
    def along(cls, start: Any, extent: Any, bins: int, ratio: int, size: int) -> "_Samples":
        step = extent / bins
        count = ratio or max(0, math.ceil(step))
        budget.reserve(32 * bins * count)
        bin_starts = start + np.arange(bins, dtype=step.dtype)[:, None] * step
        at = bin_starts + (np.arange(count, dtype=step.dtype) + 0.5) * step / count
        inside = (at >= -1) & (at <= size)
        at = at.clip(0, size - 1)
        low = np.floor(at)
        pixels = np.hstack((low, np.minimum(low + 1, size - 1))).astype(np.intp)
        return cls(pixels, np.hstack(((1 - (at - low)) * inside, (at - low) * inside)))

    def averaging(self) -> tuple[slice, Array]:
        """The pixels that are read, and the [bin, pixel] matrix that averages the samples."""
        bins, first = len(self.pixels), self.pixels.min()
        width = self.pixels.max() + 1 - first
        cells = self.pixels - first + np.arange(bins)[:, None] * width
        sums = np.bincount(cells.ravel(), self.weights.ravel(), bins * width).reshape(bins, width)
        return slice(first, first + width), (sums * 2 / cells.shape[1]).astype(self.weights.dtype)


def _pool_samples(
    image: Array, down: _Samples, across: _Samples, mode: Literal["avg", "max"]
) -> Array:
    if mode == "avg":
        (lines, vertical), (columns, horizontal) = down.averaging(), across.averaging()
        patch = image[:, lines, columns]
        narrowed = patch.reshape(-1, patch.shape[2]) @ horizontal.T
        averages: Array = vertical @ narrowed.reshape(*patch.shape[:2], len(horizontal))
        return averages
    # The standard takes the largest weighted corner, not the largest interpolated sample.
    budget.reserve(len(image) * down.pixels.size * across.pixels.size * image.itemsize)
    corners = image[:, down.pixels[:, :, None, None], across.pixels]
    largest: Array = (corners * (down.weights[:, :, None, None] * across.weights)).max((2, 4))
    return largest


@op("RoiAlign", since=16, shape=_aligned_shape)
def roi_align(
    x: Array,
    regions: Array,
    images: Array,
    /,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: Positive = 1,
    output_width: Positive = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    _require_regions(x, regions, images, 4)
    shift = 0.5 if coordinate_transformation_mode == "half_pixel" else 0
    ratio = max(0, sampling_ratio)
    corners = widened(regions) * spatial_scale - shift
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    extents = extents if shift else np.maximum(extents, 1)
    wide = widened(x)
    y = np.zeros((len(regions), x.shape[1], output_height, output_width), x.dtype)
    for index, image in budget.interruptible(enumerate(integers(images, "batch_indices"))):
        (left, top), (width, height) = starts[index], extents[index]
        down = _Samples.along(top, height, output_height, ratio, x.shape[2])
        across = _Samples.along(left, width, output_width, ratio, x.shape[3])
        if down.pixels.size and across.pixels.size:
            y[index] = _pool_samples(wide[image], down, across, mode)
    return y


@op("RoiAlign", since=10, until=15, shape=_aligned_shape)
def roi_align_unshifted(
    x: Array,
    regions: Array,
    images: Array,
    /,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: Positive = 1,
    output_width: Positive = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    return roi_align(
        x,
        regions,
        images,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _largest_in_bins(x: Array, axis: int, first: int, last: int, bins: int) -> Array:
    """An empty bin gives 0."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    bounds = (np.stack((np.floor(edges[:-1]), np.ceil(edges[1:])), 1) + first).clip(
        0, x.shape[axis]
    )
    lines = np.moveaxis(x, axis, 0)
    y = np.zeros((bins, *lines.shape[1:]), x.dtype)
    for index, (start, stop) in enumerate(bounds.astype(np.intp).tolist()):
        if start < stop:
            y[index] = lines[start:stop].max(0)
    return np.moveaxis(y, 0, axis)


def _require_bins(name: str, sizes: Ints) -> None:
    if len(sizes) != 2 or min(sizes) < 1:
        raise OperatorError(f"{name} is {list(sizes)}; give a height and a width")


@op("MaxRoiPool", shape=lambda site: (site.shape(1)[0], site.shape(0)[1], *site["pooled_shape"]))
def max_roi_pool(
    x: Array,
    regions: Array,
    /,
    *,
    pooled_shape: Annotated[Ints, _require_bins],
    spatial_scale: float = 1.0,
) -> Array:
    require_rank("rois", regions, 2)
    _require_regions(x, regions, regions[:, :1], 5)
    scaled = (widened(regions[:, 1:]) * spatial_scale).clip(-(2**30), 2**30)
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64)
    wide = widened(x)
    y = np.empty((len(regions), x.shape[1], *pooled_shape), x.dtype)
    for index, (left, top, right, bottom) in budget.interruptible(enumerate(corners.tolist())):
        lines = _largest_in_bins(wide[int(regions[index, 0])], 1, top, bottom, pooled_shape[0])
        y[index] = _largest_in_bins(lines, 2, left, right, pooled_shape[1])
    return y


def _survivors(table: Array, order: Array, limit: int, threshold: float) -> list[int]:
    """Greedy suppression. The rows of `table` are two low corners, two high ones and the area."""
    kept: list[int] = []
    table = table[:, order]
    while len(order) and len(kept) < limit:
        budget.checkpoint()
        kept.append(order[0])
        best, table, order = table[:, :1], table[:, 1:], order[1:]
        sides = np.minimum(table[2:4], best[2:4]) - np.maximum(table[:2], best[:2])
        np.maximum(sides, 0, out=sides)
        overlap = sides[0] * sides[1]
        suppressed = overlap / (table[4] + best[4] - overlap) > threshold
        if suppressed.any():
            table, order = table.compress(~suppressed, 1), order[~suppressed]
    return kept


@op("NonMaxSuppression", since=10, shape=lambda site: (None, 3))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    /,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    require_rank("scores", scores, 3)
    require_shape("boxes", boxes, len(scores), scores.shape[2], 4)
    limit = 0 if max_per_class is None else integer(max_per_class, "max_output_boxes_per_class")
    threshold = 0.0 if iou_threshold is None else float(scalar(iou_threshold, "iou_threshold"))
    if not 0 <= threshold <= 1:
        raise OperatorError(f"iou_threshold is {threshold}; it must be from 0 to 1")
    first, second = np.split(widened(boxes).mT, 2, 1)
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    tables = np.concatenate((low, high, (high - low).prod(1, keepdims=True)), 1)
    eligible = np.ones(scores.shape, bool)
    if score_threshold is not None:
        eligible = scores > scalar(score_threshold, "score_threshold")
    selected: list[tuple[int, int, int]] = []
    for image, label in budget.interruptible(np.argwhere(eligible.any(2)).tolist()):
        (candidates,) = eligible[image, label].nonzero()
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        selected += ((image, label, i) for i in _survivors(tables[image], order, limit, threshold))
    return np.array(selected, np.int64).reshape(-1, 3)
