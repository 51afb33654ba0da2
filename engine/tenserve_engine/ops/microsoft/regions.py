"""CropAndResize, with which detectors from TensorFlow cut out their regions."""

from typing import Literal

import numpy as np

from tenserve_engine.ir import Array, Shape
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    integers,
    positive,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import in_float, widened


def _cropped_shape(site: Site) -> Shape:
    return site.shape(1)[0], site.shape(0)[1], *site.dims(3)


def _sample_points(start: Array, end: Array, count: int, size: int) -> Array:
    """[region, sample], in pixels. The first and last samples lie on a region's edges."""
    last = size - 1
    if count == 1:
        return np.asarray((start + end) / 2 * last)[:, None]
    step = (end - start) * last / (count - 1)
    points: Array = start[:, None] * last + np.arange(count, dtype=step.dtype) * step[:, None]
    points[:, -1] = end * last
    return points


@op("CropAndResize", domain=MICROSOFT, shape=_cropped_shape, dtype=input_dtype)
@in_float
def crop_and_resize(
    x: Array,
    regions: Array,
    images: Array,
    crop_size: Array,
    /,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Array:
    """A region is [top, left, bottom, right], as fractions of the image."""
    require_rank("the input", x, 4)
    require_shape("rois", regions, images.size, 4)
    require_shape("crop_size", crop_size, 2)
    require_within("the batch index", images, 0, len(x) - 1)
    positive("the size of the feature map", x.shape[2] * x.shape[3])
    height, width = (positive("crop_size", size) for size in integers(crop_size, "crop_size"))
    reserve(4 * len(regions) * x.shape[1] * height * width * x.itemsize)
    top, left, bottom, right = widened(regions).T
    down = _sample_points(top, bottom, height, x.shape[2])[:, :, None]
    across = _sample_points(left, right, width, x.shape[3])[:, None]
    inside = (down >= 0) & (down <= x.shape[2] - 1) & (across >= 0) & (across <= x.shape[3] - 1)
    down, across = np.where(inside, down, 0), np.where(inside, across, 0)

    def pixels(row: Array, column: Array) -> Array:
        """[region, height, width, channel]."""
        picked: Array = x[images.reshape(-1, 1, 1), :, row.astype(np.intp), column.astype(np.intp)]
        return picked

    def along(row: Array) -> Array:
        return _blend(pixels(row, np.floor(across)), pixels(row, np.ceil(across)), across)

    if mode == "nearest":
        y = pixels(np.floor(down + 0.5), np.floor(across + 0.5))
    else:
        y = _blend(along(np.floor(down)), along(np.ceil(down)), down)
    y[~inside] = extrapolation_value
    return np.moveaxis(y, -1, 1).astype(x.dtype, copy=False)


def _blend(low: Array, high: Array, at: Array) -> Array:
    blended: Array = low + (high - low) * (at - np.floor(at))[..., None]
    return blended
