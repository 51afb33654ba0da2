"""Resampling and boxes."""

import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import floats, ints
from tests.support.oracle import case


@sweep
def resize(d):
    opset, mode = d.pick(11, 13, 18, 19), d.pick("nearest", "nearest", "linear", "cubic")
    x = d.normal(*d.sizes(2, 1, 2), *d.sizes(2, 2, 9))
    coordinates = d.pick(
        *["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"],
        "half_pixel_symmetric" if opset >= 19 else None,
        "tf_half_pixel_for_nn" if opset == 11 and mode == "nearest" else None,
    )
    crops = coordinates == "tf_crop_and_resize"
    axes = d.maybe([2, 3]) if opset >= 18 else None
    lead = 0 if axes else 2
    absent = floats() if opset == 11 else None
    roi = floats(*[0] * lead, *d.uniform(-0.2, 0.4, 2), *[1] * lead, *d.uniform(0.6, 1.2, 2))
    scales = floats(
        *[1] * lead, d.pick(0.5, 0.6, 0.7, 1.5, 2, 3), d.pick(0.5, 1.7, 2 if crops else 1)
    )
    sizes = ints(
        *x.shape[:lead],
        x.shape[2] + d.pick(-1, 1, 2, 5),
        x.shape[3] + d.pick(-1, 3, 1 if crops else 0),
    )
    target = d.pick([scales], [absent, sizes])
    return case(
        "Resize",
        [x, roi if crops else absent, *target],
        opset,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=coordinates,
        nearest_mode=d.pick(None, "floor", "ceil", "round_prefer_ceil"),
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.flip() if mode == "cubic" else None,
        extrapolation_value=d.maybe(7.0),
        antialias=d.flip() if opset >= 18 and mode != "nearest" else None,
        keep_aspect_ratio_policy=d.pick(None, "not_larger", "not_smaller")
        if axes and len(target) > 1
        else None,
    )


@sweep
def upsample(d):
    x, mode = d.normal(2, 2, *d.sizes(2, 2, 7)), d.pick("nearest", "linear")
    scales = [1.0, 1.0, d.pick(1.5, 2.0, 3.0), d.pick(1.0, 2.0, 2.5)]
    return d.pick(
        case("Upsample", [x], 7, scales=scales, mode=mode),
        case("Upsample", [x, floats(*scales)], 9, mode=mode),
        case("Resize", [x, floats(*scales[:3], d.pick(0.5, 0.6, 2))], 10, mode=mode),
    )


@sweep
def grid_sample(d):
    opset = d.pick(16, 20, 22)
    rank = 2 if opset == 16 else d.randint(2, 3)
    mode = d.pick("nearest", "linear", "cubic" if rank == 2 else "linear")
    inputs = [d.normal(2, 3, *d.sizes(rank, 2, 5)), d.uniform(-2.5, 2.5, 2, *d.sizes(rank), rank)]
    return case(
        "GridSample",
        inputs,
        opset,
        mode=f"bi{mode}" if opset == 16 and mode != "nearest" else mode,
        padding_mode=d.pick("zeros", "border", "reflection"),
        align_corners=d.flip(),
    )


@sweep
def affine_grid(d):
    rank = d.randint(2, 3)
    inputs = [d.normal(2, rank, rank + 1), ints(2, 1, *d.sizes(rank, 2, 5))]
    return case("AffineGrid", inputs, 20, align_corners=d.flip())


@sweep
def regions(d):
    x, images, opset = d.normal(2, 3, 9, 11), d.integers(0, 1, 5), d.pick(10, 16)
    corners = d.uniform(-3, 8, 5, 2)
    boxes = np.hstack((corners, corners + d.uniform(0.2, 9, 5, 2)))
    height, width = d.sizes(2)
    scale = d.pick(0.5, 1.0)
    if d.random() < 0.3:
        boxes = np.hstack((images[:, None].astype(np.float32), boxes))
        return case("MaxRoiPool", [x, boxes], pooled_shape=[height, width], spatial_scale=scale)
    return case(
        "RoiAlign",
        [x, boxes, images],
        opset,
        mode=d.pick("avg", "max"),
        coordinate_transformation_mode=d.maybe("output_half_pixel") if opset > 10 else None,
        output_height=height,
        output_width=width,
        sampling_ratio=d.randint(0, 2),
        spatial_scale=scale,
    )


@sweep
def non_max_suppression(d):
    boxes, scores = d.uniform(0, 4, 2, 30, 4), d.uniform(0, 1, 2, 3, 30).round(1)
    limits = [ints(d.pick(0, 3, 2**63 - 1)), d.maybe(floats(d.random())), d.maybe(floats(0.5))]
    return case(
        "NonMaxSuppression", [boxes, scores, *limits], d.pick(10, 11), center_point_box=d.flip()
    )


@sweep
def resize_to_nearly_the_same_size(d):
    """Rounding leaves an axis its size, although its scale is not 1."""
    x = d.normal(1, 2, d.randint(6, 9), d.randint(2, 4))
    target = d.pick([floats(d.pick(1, 1.1, 0.7), 1.2)], [None, ints(x.shape[2] + d.pick(-1, 1), 5)])
    return case(
        "Resize",
        [x, None, *target],
        19,
        axes=[2, 3],
        mode=d.pick("linear", "cubic"),
        antialias=d.flip(),
        keep_aspect_ratio_policy="not_larger" if len(target) > 1 else None,
    )
