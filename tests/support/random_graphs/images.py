"""Motifs of convolutional networks, for [batch, channels, ...] with a number of channels."""

from tests.support.random_graphs.builder import Tensor
from tests.support.random_graphs.layers import epilogue
from tests.support.random_graphs.pointwise import activation


def _window(b, x, *, sizes=(1, 1, 2, 3, 3, 3, 5)):
    """Attributes of a window that fits any input, and the sizes that it gives."""
    rank = len(x.shape) - 2
    kernel = [b.pick(*sizes)] * rank if b.chance(0.8) else [b.pick(*sizes) for _ in range(rank)]
    strides = [b.pick(1, 1, 2)] * rank if b.chance(0.8) else [b.pick(1, 2, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": strides}
    if b.chance(0.15):
        attributes["auto_pad"] = b.pick("SAME_UPPER", "SAME_LOWER")
        attributes["strides"] = list(map(min, strides, kernel))
    elif b.chance(0.2) and x.shape[2:] in (("h", "w"), ("w",)):
        return attributes, _new_sizes(b, x)
    else:
        before = [b.pick(size // 2, size // 2, size - 1, 0) for size in kernel]
        attributes["pads"] = before + [k - 1 - p for k, p in zip(kernel, before, strict=True)]
    keeps_size = max(attributes["strides"]) == 1
    return attributes, x.shape[2:] if keeps_size else _new_sizes(b, x)


def _new_sizes(b, x):
    return tuple(b.name("size") for _ in x.shape[2:])


def batch_normalization(b, x):
    channels = x.shape[1]
    scale, bias, mean = (b.weight(channels) for _ in range(3))
    variance = b.constant(b.rng.random(channels) + 0.5)
    epsilon = b.pick(1e-5, 0.1)
    return Tensor(
        b.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon), x.shape
    )


def _groups(b, channels):
    """A number of groups, and of output channels."""
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    groups = b.pick(1, 1, channels, b.pick(*divisors))
    return groups, b.pick(channels, b.width() if groups == 1 else groups * b.pick(1, 2, 3))


def convolution(b, x):
    source, channels = x, x.shape[1]
    groups, maps = _groups(b, channels)
    attributes, sizes = _window(b, x)
    kernel = attributes["kernel_shape"]
    if "pads" in attributes and b.chance(0.2):
        attributes["dilations"] = [2] * len(kernel)
        attributes["pads"] = [2 * pad for pad in attributes["pads"]]
    if "pads" in attributes and b.chance(0.2):
        pads = attributes.pop("pads")
        widths = b.ints(0, 0, *pads[: len(kernel)], 0, 0, *pads[len(kernel) :])
        fill, mode = b.pick((0.0, "constant"), (0.0, "constant"), (1.0, "constant"), (0.0, "edge"))
        source = b.op("Pad", x, widths, fill, mode=mode)
    scale = (channels // groups * kernel[0] * kernel[-1]) ** -0.5
    weights = [b.weight(maps, channels // groups, *kernel, scale=scale), b.weight(maps)]
    result = b.op("Conv", source, *weights[: b.pick(1, 2)], group=groups, **attributes)
    y = Tensor(result, (x.shape[0], maps, *sizes))
    if b.chance(0.4):
        y = batch_normalization(b, y)
    if b.chance(0.2):
        per_channel = b.weight(maps, *[1] * len(kernel))
        y = Tensor(b.op(b.pick("Add", "Mul", "PRelu"), y, per_channel), y.shape)
    return epilogue(b, y, x)


def transposed_convolution(b, x):
    channels, rank = x.shape[1], len(x.shape) - 2
    groups, maps = _groups(b, channels)
    size, stride, pad = b.pick((2, 2, 0), (3, 2, 1), (4, 2, 1), (3, 1, 1), (1, 2, 0))
    weight = b.weight(channels, maps // groups, *[size] * rank, scale=channels**-0.5)
    result = b.op(
        "ConvTranspose",
        x,
        *[weight, b.weight(maps)][: b.pick(1, 2)],
        group=groups,
        strides=[stride] * rank,
        pads=[pad] * 2 * rank,
        output_padding=[b.pick(0, stride - 1)] * rank,
    )
    y = Tensor(result, (x.shape[0], maps, *_new_sizes(b, x)))
    return epilogue(b, batch_normalization(b, y) if b.chance(0.4) else y, x)


def pool(b, x):
    attributes, sizes = _window(b, x, sizes=(2, 3))
    op_type = b.pick("MaxPool", "AveragePool")
    if x.shape[2:] == ("h", "w") and "auto_pad" not in attributes and b.chance(0.3):
        attributes.pop("pads", None)
        attributes |= {"kernel_shape": [2] * len(sizes), "strides": [2] * len(sizes)}
        attributes["ceil_mode"], sizes = 1, _new_sizes(b, x)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = b.pick(0, 1)
    return Tensor(b.op(op_type, x, **attributes), (*x.shape[:2], *sizes))


def overhanging_pool(b, x):
    """The window is larger than the smallest inputs."""
    if x.shape[2:] not in (("h", "w"), ("w",)) or b.fixed.keys() & {"h", "w"}:
        return pool(b, x)
    window = {key: [7] * (len(x.shape) - 2) for key in ("kernel_shape", "strides")}
    result = b.op(b.pick("MaxPool", "AveragePool"), x, **window)
    return Tensor(result, (*x.shape[:2], *_new_sizes(b, x)))


def wide_convolution(b, x):
    """Enough channels for Winograd's method, whose tiles must not spread an outlier."""
    ones = [1] * (len(x.shape) - 2)
    wide = b.op("Conv", x, b.weight(32, x.shape[1], *ones, scale=x.shape[1] ** -0.5))
    weight = b.weight(32, 32, *[3] * len(ones), scale=1 / 17)
    return Tensor(b.op("Conv", wide, weight, pads=ones * 2), (x.shape[0], 32, *x.shape[2:]))


def excitation(b, x):
    pooled = b.op(b.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    ones = [1] * (len(x.shape) - 2)
    if b.chance(0.3):
        return Tensor(b.op("Flatten", pooled), x.shape[:2])
    weight = b.weight(x.shape[1], x.shape[1], *ones, scale=x.shape[1] ** -0.5)
    gate = activation(b, Tensor(b.op("Conv", pooled, weight), (*x.shape[:2], *ones)))
    return Tensor(b.op("Mul", x, gate), x.shape)


def upsample(b, x):
    scales = b.constant([1, 1] + [2] * (len(x.shape) - 2))
    mode = b.pick("nearest", "linear") if len(x.shape) == 4 else "nearest"
    return Tensor(b.op("Resize", x, "", scales, mode=mode), (*x.shape[:2], *_new_sizes(b, x)))


MOTIFS = [convolution] * 6 + [
    batch_normalization,
    transposed_convolution,
    pool,
    pool,
    overhanging_pool,
    wide_convolution,
    wide_convolution,
    excitation,
    upsample,
]
