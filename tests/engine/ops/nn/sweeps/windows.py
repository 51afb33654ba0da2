"""Convolution and pooling."""

import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import ints
from tests.support.oracle import case


def _window(d, rank, *, dilated=True):
    """Attributes, a kernel, and sizes that it fits in."""
    kernel, auto_pad = d.sizes(rank), d.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
    dilations = d.maybe(d.sizes(rank, 1, 2)) if dilated and not same else None
    attributes = {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "strides": d.maybe([d.randint(1, k if same else 3) for k in kernel]),
        "pads": None if auto_pad else d.maybe([d.randrange(k) for k in kernel * 2]),
    }
    spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilations or [1] * rank, strict=True)]
    return attributes, kernel, [span + d.randint(0, 6) for span in spans]


@sweep
def conv(d):
    attributes, kernel, sizes = _window(d, d.randint(1, 3))
    batch, group, depth, filters = d.sizes(4, 1, 3)
    x, weight = d.normal(batch, group * depth, *sizes), d.normal(group * filters, depth, *kernel)
    inputs = [x, weight, d.maybe(d.normal(group * filters))]
    return case(
        "Conv", inputs, d.pick(7, 11, 22), group=group, kernel_shape=d.maybe(kernel), **attributes
    )


@sweep
def conv_transpose(d):
    rank = d.randint(1, 3)
    attributes, kernel, sizes = _window(d, rank)
    batch, group, depth, filters = d.sizes(4, 1, 3)
    strides = attributes["strides"] or [1] * rank
    if attributes["auto_pad"] in (None, "VALID"):
        attributes["output_padding"] = d.maybe([d.randrange(stride) for stride in strides])
    if not attributes["auto_pad"] and d.random() < 0.3:
        axes = zip(sizes, strides, kernel, strict=True)
        attributes["output_shape"] = [(n - 1) * s + d.randint(1, k) for n, s, k in axes]
    x, weight = d.normal(batch, group * depth, *sizes), d.normal(group * depth, filters, *kernel)
    inputs = [x, weight, d.maybe(d.normal(group * filters))]
    return case("ConvTranspose", inputs, d.pick(7, 11, 22), group=group, **attributes)


@sweep
def deform_conv(d):
    kernel, sizes, strides = d.sizes(2, 1, 3), d.sizes(2, 3, 6), d.sizes(2, 1, 2)
    batch, group, offset_group, pad = d.sizes(4, 1, 2)
    out = [(n + 2 * pad - k) // s + 1 for n, k, s in zip(sizes, kernel, strides, strict=True)]
    taps = offset_group * kernel[0] * kernel[1]
    x, weight = d.normal(batch, 4, *sizes), d.normal(2, 4 // group, *kernel)
    inputs = [
        x,
        weight,
        d.normal(batch, 2 * taps, *out),
        d.maybe(d.normal(2)),
        d.maybe(d.normal(batch, taps, *out)),
    ]
    return case(
        "DeformConv",
        inputs,
        d.pick(19, 22),
        group=group,
        offset_group=offset_group,
        strides=strides,
        pads=[pad] * 4,
    )


@sweep
def col2im(d):
    rank = d.randint(1, 3)
    kernel, sizes = np.array(d.sizes(rank, 1, 3)), np.array(d.sizes(rank, 5, 7))
    strides, dilations, pads = (
        d.sizes(rank, 1, 2),
        d.sizes(rank, 1, 2 if rank == 2 else 1),
        d.sizes(2 * rank, 0, 2),
    )
    windows = (sizes + pads[:rank] + pads[rank:] - (kernel - 1) * dilations - 1) // strides + 1
    x = d.normal(2, 2 * kernel.prod(), windows.prod())
    return case("Col2Im", [x, sizes, kernel], 18, strides=strides, dilations=dilations, pads=pads)


def _pool(d, name, opset, ceil_mode_since, dilations_since, **own):
    attributes, kernel, sizes = _window(d, d.randint(1, 3), dilated=opset >= dilations_since)
    ceil_mode = d.flip() if opset >= ceil_mode_since else None
    x = d.normal(*d.sizes(2, 1, 3), *sizes)
    return case(name, [x], opset, kernel_shape=kernel, ceil_mode=ceil_mode, **attributes, **own)


@sweep
def max_pool(d):
    opset = d.pick(7, 8, 10, 12, 22)
    own = {"outputs": d.randint(1, 2), "storage_order": d.flip()} if opset > 7 else {}
    pool = _pool(d, "MaxPool", opset, 10, 10, **own)
    if opset >= 12 and d.flip():
        pool.inputs[0] = pool.inputs[0].astype(np.int8)
    return pool


@sweep
def average_pool(d):
    return _pool(d, "AveragePool", d.pick(7, 10, 11, 19, 22), 10, 19, count_include_pad=d.flip())


@sweep
def lp_pool(d):
    return _pool(d, "LpPool", d.pick(7, 11, 18), 18, 18, p=d.randint(1, 3))


@sweep
def global_pool(d):
    name = d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    p = d.randint(1, 3) if name == "GlobalLpPool" else None
    return case(name, [d.normal(*d.sizes(d.randint(3, 5)))], p=p)


@sweep
def max_unpool(d):
    x, size = d.normal(2, 2, 2, 3), d.pick(4, 5)
    indices = d.numpy.permutation(96)[: x.size].reshape(x.shape)
    return case(
        "MaxUnpool",
        [x, indices, d.maybe(ints(2, 2, size, 6))],
        d.pick(9, 11, 22),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )


@sweep
def integer_conv(d):
    attributes, kernel, sizes = _window(d, d.randint(1, 2))
    group, depth, each = d.randint(1, 2), d.pick(1, 3, 200), d.flip()
    x, weight = (
        d.quantized(np.uint8, 2, group * depth, *sizes),
        d.quantized(np.uint8, 4, depth, *kernel),
    )
    zeros = [d.quantized(np.uint8), d.quantized(np.uint8)]
    if d.flip():
        return case("ConvInteger", [x, weight, *map(d.maybe, zeros)], 10, group=group, **attributes)
    inputs = [
        x,
        d.scale(),
        zeros[0],
        weight,
        d.scale(*[4] * each),
        zeros[1],
        d.scale(times=20 * depth),
        d.quantized(np.uint8),
    ]
    return case(
        "QLinearConv",
        [*inputs, d.maybe(d.integers(-999, 999, 4, dtype=np.int32))],
        10,
        group=group,
        **attributes,
    )


@sweep
def pool_of_a_small_image(d):
    """The window overhangs the image, by less than a stride or by so much that nothing is left."""
    name, opset = d.pick("MaxPool", "AveragePool", "AveragePool", "LpPool"), d.pick(11, 19)
    kernel, strides, pads = d.sizes(2, 3, 4), d.sizes(2, 2, 4), d.maybe([0, 1, 0, 0])
    x = d.normal(2, d.pick(2, 17), d.randint(max(1, kernel[0] - strides[0]), kernel[0] - 1), 7)
    padding = {"count_include_pad": d.flip()} if name == "AveragePool" else {}
    return case(name, [x], opset, kernel_shape=kernel, strides=strides, pads=pads, **padding)
