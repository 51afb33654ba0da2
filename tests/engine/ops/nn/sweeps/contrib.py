"""ONNX Runtime's own tensor, image and hashing operators."""

import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import floats, ints, scalar, text
from tests.support.oracle import microsoft


@sweep
def contrib_grid_sample(d):
    return microsoft(
        "GridSample",
        [d.normal(2, 3, 4, 5), d.uniform(-1.5, 1.5, 2, 3, 2, 2)],
        mode=d.pick(None, "nearest", "bicubic"),
        padding_mode=d.pick(None, "border", "reflection"),
        align_corners=d.flip(),
    )


@sweep
def inverse(d):
    size = d.randint(1, 4)
    noise = d.normal(*d.sizes(d.randint(0, 2), 2, 3), size, size)
    return microsoft("Inverse", [noise + 5 * np.eye(size, dtype=np.float32)])


@sweep
def contrib_trilu(d):
    return microsoft(
        "Trilu", [d.normal(2, 3, 4), d.maybe(scalar(d.randint(-2, 2)))], upper=d.flip()
    )


@sweep
def contrib_pad(d):
    pads = ints(0, *d.sizes(2, 0, 2), 0, *d.sizes(2, 0, 2))
    inputs = [d.normal(2, 3, 4), d.pick(pads, pads[None]), d.maybe(floats(3))]
    return microsoft("Pad", inputs, mode=d.pick(None, "edge", "reflect"))


@sweep
def contrib_gather_nd(d):
    indices = d.integers(0, 2, 3, d.randint(1, 2), dtype=d.pick(np.int32, np.int64))
    return microsoft("GatherND", [d.normal(3, 4, 2), indices])


@sweep
def contrib_shapes(d):
    bounds = [scalar(value, np.int32) for value in (d.randint(-3, 3), 9, 2)]
    return d.pick(
        microsoft("Range", bounds[: d.pick(2, 3)]),
        microsoft("ExpandDims", [d.normal(2, 3), scalar(d.randint(-3, 2), np.int32)]),
        microsoft("Unique", [d.normal(9).round()], outputs=3),
    )


@sweep
def unfold_tensor(d):
    size, step = d.sizes(2, 1, 3)
    return microsoft("UnfoldTensor", [d.normal(3, 7, 5)], dim=d.pick(None, 1), size=size, step=step)


@sweep
def dynamic_time_warping(d):
    costs = d.normal(*d.pick([], [1]), *d.sizes(2, 1, 8))
    return microsoft("DynamicTimeWarping", [d.pick(costs, costs.round())])


@sweep
def transpose_matmul(d):
    inputs = [d.normal(2, 3, 3), d.normal(3, 3)]
    return microsoft("TransposeMatMul", inputs, transA=d.flip(), transB=d.flip(), alpha=0.5)


@sweep
def crop_and_resize(d):
    count = d.randint(0, 4)
    regions = d.pick(d.uniform(-0.2, 1.2, count, 4), np.tile(floats(0, 0, 1, 1), (count, 1)))
    images, size = d.integers(0, 1, count, dtype=np.int32), ints(*d.sizes(2, 1, 7), dtype=np.int32)
    return microsoft(
        "CropAndResize",
        [d.normal(2, 3, *d.sizes(2, 1, 6)), regions, images, size],
        mode=d.pick(None, "nearest"),
        extrapolation_value=d.maybe(7.0),
    )


@sweep
def murmur_hash(d):
    words = text(*("".join(d.choices("ab é日", k=d.randint(0, 9))) for _ in range(6)))
    numbers = (d.normal(6) * 1000).astype(d.pick(np.int32, np.int64, np.float32, np.float64))
    x = d.pick(words, numbers).reshape(2, 3)
    return microsoft("MurmurHash3", [x], positive=d.flip(), seed=d.maybe(d.randrange(2**32)))


def _quantization(d, dtype, times=1):
    return [d.scale(times=times), d.quantized(dtype)]


@sweep
def qlinear_where(d):
    dtype = d.pick(np.int8, np.uint8)
    shapes = d.pick([(3, 4)] * 3, [(3, 1), (3, 4), (4,)], [(4,), (), (3, 4)])
    a, b = ([d.quantized(dtype, *shape), *_quantization(d, dtype)] for shape in shapes[1:])
    return microsoft("QLinearWhere", [d.normal(*shapes[0]) > 0, *a, *b, *_quantization(d, dtype)])


@sweep
def channels_last_convolution(d):
    rank, last, group = d.randint(1, 2), d.flip(), d.pick(1, 2)
    x = d.quantized(np.uint8, 2, 4, *d.sizes(rank, 4, 6))
    weight = d.weights(np.int8, 6, 4 // group, *d.sizes(rank, 1, 3))
    inputs = [np.moveaxis(x, 1, -1).copy() if last else x, *_quantization(d, np.uint8)]
    inputs += [
        weight,
        d.scale(*d.pick([], [6])),
        scalar(0, np.int8),
        *_quantization(d, np.uint8, 9),
    ]
    return microsoft(
        "QLinearConv",
        [*inputs, d.maybe(d.integers(-500, 500, 6, dtype=np.int32))],
        constants=d.pick((), range(1, 9)),
        channels_last=last,
        group=group,
        pads=d.maybe([1] * 2 * rank),
        strides=d.maybe([2] * rank),
    )


@sweep
def channels_last_max_pool(d):
    x = d.quantized(d.pick(np.int8, np.uint8), 2, *d.sizes(2, 4, 7), 3)
    window = {"strides": d.maybe([2, 2]), "pads": d.maybe([1, 0, 1, 1])}
    return microsoft("NhwcMaxPool", [x], kernel_shape=d.sizes(2, 2, 3), **window)
