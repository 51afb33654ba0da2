"""Random one-node cases over each operator's attributes, inputs and opsets.

They stay within what ONNX Runtime computes rightly; `test_against_the_standard.py` has the rest.
"""

import random

import numpy as np

from tests.support.arrays import floats, ints, scalar
from tests.support.oracle import Case

SWEEPS = {}


def sweep(function):
    SWEEPS[function.__name__] = lambda seed: function(Dice(seed))
    return function


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)

    def pick(self, *options):
        return self.choice(options)

    def flip(self):
        return self.randint(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def sizes(self, count, low=1, high=4):
        return [self.randint(low, high) for _ in range(count)]

    def normal(self, *shape):
        return np.asarray(self.numpy.standard_normal(shape), np.float32)

    def uniform(self, low, high, *shape):
        return np.asarray(self.numpy.uniform(low, high, shape), np.float32)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.numpy.integers(low, high, shape, endpoint=True), dtype)

    def quantized(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def scale(self, *shape, times=1):
        return self.uniform(0.01 * times, 0.05 * times, *shape)

    def weights(self, dtype, *shape):
        """Seven bits if signed, since ONNX Runtime's products of larger ones saturate on AVX2."""
        return self.quantized(dtype, *shape) // (2 if dtype == np.int8 else 1)


def case(op_type, inputs, opset=21, outputs=1, domain="", constants=(), **attributes):
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    given = {name: value for name, value in attributes.items() if value is not None}
    weights = tuple(i for i in constants if i < len(inputs) and inputs[i] is not None)
    return Case(op_type, inputs, given, opset, domain, outputs, weights)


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
    batch, group, depth, made = d.sizes(4, 1, 3)
    x, weight = d.normal(batch, group * depth, *sizes), d.normal(group * made, depth, *kernel)
    inputs = [x, weight, d.maybe(d.normal(group * made))]
    return case(
        "Conv", inputs, d.pick(7, 11, 22), group=group, kernel_shape=d.maybe(kernel), **attributes
    )


@sweep
def conv_transpose(d):
    rank = d.randint(1, 3)
    attributes, kernel, sizes = _window(d, rank)
    batch, group, depth, made = d.sizes(4, 1, 3)
    strides = attributes["strides"] or [1] * rank
    if attributes["auto_pad"] in (None, "VALID"):
        attributes["output_padding"] = d.maybe([d.randrange(stride) for stride in strides])
    if not attributes["auto_pad"] and d.random() < 0.3:
        axes = zip(sizes, strides, kernel, strict=True)
        attributes["output_shape"] = [(n - 1) * s + d.randint(1, k) for n, s, k in axes]
    x, weight = d.normal(batch, group * depth, *sizes), d.normal(group * depth, made, *kernel)
    inputs = [x, weight, d.maybe(d.normal(group * made))]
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


def _pool(d, name, opset, ceils, dilates, **own):
    attributes, kernel, sizes = _window(d, d.randint(1, 3), dilated=opset >= dilates)
    ceil_mode = d.flip() if opset >= ceils else None
    x = d.normal(*d.sizes(2, 1, 3), *sizes)
    return case(name, [x], opset, kernel_shape=kernel, ceil_mode=ceil_mode, **attributes, **own)


@sweep
def max_pool(d):
    opset = d.pick(7, 8, 10, 12, 22)
    own = {"outputs": d.randint(1, 2), "storage_order": d.flip()} if opset > 7 else {}
    made = _pool(d, "MaxPool", opset, 10, 10, **own)
    if opset >= 12 and d.flip():
        made.inputs[0] = made.inputs[0].astype(np.int8)
    return made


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
def softmax(d):
    x = d.normal(*d.sizes(d.randint(2, 4))) * d.pick(1, 1000)
    axis = d.maybe(d.randrange(-x.ndim, x.ndim))
    return case(d.pick("Softmax", "LogSoftmax", "Hardmax"), [x], d.pick(11, 12, 13), axis=axis)


@sweep
def channel_normalization(d):
    x = d.normal(d.randint(1, 3), 6, *d.sizes(d.randint(1, 3), 2, 4))
    epsilon, affine = d.maybe(0.1), [x, d.normal(6), d.normal(6)]
    statistics, groups = [d.normal(6), d.uniform(0.5, 2, 6)], d.pick(1, 2, 3, 6)
    return d.pick(
        case("BatchNormalization", affine + statistics, d.pick(7, 9, 13, 14, 15), epsilon=epsilon),
        case("BatchNormalization", affine + statistics, 15, 3, training_mode=1, momentum=0.7),
        case("BatchNormalization", [x, *d.uniform(0.5, 2, 4, *x.shape[1:])], 7, spatial=0),
        case("InstanceNormalization", affine, d.pick(7, 22), epsilon=epsilon),
        case("GroupNormalization", affine, 21, num_groups=groups, epsilon=epsilon),
        case(
            "LRN", [d.normal(2, 6, 3, 2)], d.pick(7, 13), size=d.pick(1, 3, 5), alpha=0.5, bias=2.0
        ),
    )


@sweep
def axis_normalization(d):
    x = d.normal(*d.sizes(d.randint(1, 4), 3, 5))
    axis = d.randrange(-x.ndim, x.ndim)
    scale, bias = d.normal(2, *x.shape[axis:])
    return d.pick(
        case(
            "LayerNormalization",
            [x, scale, d.maybe(bias)],
            d.pick(11, 17),
            d.randint(1, 3),
            axis=axis,
        ),
        case("RMSNormalization", [x, scale], 23, axis=axis, epsilon=d.maybe(0.1)),
        case("SimplifiedLayerNormalization", [x, scale], 14, d.randint(1, 2), axis=axis),
        case("LpNormalization", [x * (x > 0)], axis=axis, p=d.pick(1, 2)),
        case("MeanVarianceNormalization", [d.normal(3, 2, 4, 3)], 13, axes=d.maybe([1, 2])),
    )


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
def recurrent(d):
    name, gates, slots = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, (steps, batch, features, hidden) = 1 + (direction == "bidirectional"), d.sizes(4)
    inputs = [
        d.normal(steps, batch, features),
        d.normal(ways, gates * hidden, features) / 2,
        d.normal(ways, gates * hidden, hidden) / 2,
        d.maybe(d.normal(ways, 2 * gates * hidden)),
        d.maybe(d.integers(0, steps, batch, dtype=np.int32)),
        d.maybe(d.normal(ways, batch, hidden)),
    ]
    own = {"linear_before_reset": d.flip()} if name == "GRU" else {}
    if name == "LSTM":
        inputs += [d.maybe(d.normal(ways, batch, hidden)), d.maybe(d.normal(ways, 3 * hidden))]
        own = {"input_forget": d.flip()}
    if d.flip():
        names = d.choices(["Sigmoid", "Tanh", "Relu", "Softsign", "HardSigmoid"], k=ways * slots)
        own |= {"activations": names, "activation_alpha": [0.3] * 6, "activation_beta": [0.4] * 6}
    outputs = d.randint(1, 3 if name == "LSTM" else 2)
    return case(
        name,
        inputs,
        d.pick(7, 14, 22),
        outputs,
        direction=direction,
        hidden_size=hidden,
        clip=d.maybe(0.7),
        **own,
    )


@sweep
def linear_quantization(d):
    opset, shape = d.pick(10, 13, 19, 21, 23), d.sizes(d.randint(2, 4), 2, 5)
    dtype = d.pick(np.uint8, np.int8, *[np.int16, np.uint16] * (opset >= 21))
    axis, block_size, each = None, None, []
    if opset >= 13 and d.flip():
        axis = d.randrange(-len(shape), len(shape))
        each = [shape[axis]]
        if opset >= 21 and d.flip():
            block_size, each = 2, list(shape)
            each[axis] = (shape[axis] + 1) // 2
    name, x = d.pick(
        ("QuantizeLinear", d.normal(*shape) * 3), ("DequantizeLinear", d.quantized(dtype, *shape))
    )
    inputs = [x, d.scale(*each), d.maybe(d.quantized(dtype, *each))]
    return case(name, inputs, opset, axis=axis, block_size=block_size)


@sweep
def dynamic_quantization(d):
    x = d.normal(*d.sizes(2)) * d.pick(0, 1, 1, 100) + d.pick(0, 5, -5)
    return case("DynamicQuantizeLinear", [x], 11, 3)


@sweep
def integer_product(d):
    left, right = d.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    depth, each = d.pick(3, 40, 1500), d.pick([], [5])
    a, b = d.quantized(left, *d.sizes(d.randint(2, 3)), depth), d.weights(right, depth, 5)
    zeros = [d.quantized(left), d.quantized(right, *each)]
    if d.flip():
        return case("MatMulInteger", [a, b, *map(d.maybe, zeros)], 10, constants=[1, 3])
    inputs = [
        a,
        d.scale(),
        zeros[0],
        b,
        d.scale(*each),
        zeros[1],
        d.scale(times=depth),
        d.quantized(left),
    ]
    return case("QLinearMatMul", inputs, d.pick(10, 21), constants=range(1, 8))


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
def attention(d):
    opset, (batch, tokens, new, old), shared = d.pick(23, 24), d.sizes(4), d.pick(1, 2, 4)
    new = 1 if tokens == 1 else new
    shapes = [(batch, 4, tokens, 8), (batch, shared, new, 8), (batch, shared, new, 6)]
    own, past, lengths = {}, [None, None], None
    if d.flip():
        shapes = [(b, n, heads * width) for b, heads, n, width in shapes]
        own = {"q_num_heads": 4, "kv_num_heads": shared}
    if d.flip():
        past = [d.normal(batch, shared, old, 8), d.normal(batch, shared, old, 6)]
    elif opset > 23:
        lengths = d.maybe(d.integers(1, new, batch))
    keys = new + old * (past[0] is not None)
    mask = d.normal(*d.pick((), (batch, 1), (1, 4), (batch, 4)), tokens, keys)
    return case(
        "Attention",
        [*(d.normal(*shape) for shape in shapes), d.pick(None, mask, mask > -0.5), *past, lengths],
        opset,
        1 if past[0] is None else d.randint(3, 4),
        is_causal=d.flip(),
        scale=d.maybe(0.2),
        softcap=d.maybe(1.5),
        qk_matmul_output_mode=d.pick(0, 1, 3),
        **own,
    )


@sweep
def rotary_embedding(d):
    batch, tokens = d.sizes(2)
    rotated, flat = d.pick(4, 8), d.flip()
    x = d.normal(batch, tokens, 24) if flat else d.normal(batch, 3, tokens, 8)
    ids = d.maybe(d.integers(0, 8, batch, tokens))
    tables = d.normal(2, *((batch, tokens) if ids is None else (9,)), rotated // 2)
    return case(
        "RotaryEmbedding",
        [x, *tables, ids],
        23,
        interleaved=d.flip(),
        num_heads=3,
        rotary_embedding_dim=rotated,
    )


@sweep
def fourier(d):
    parts, inverse = d.randint(1, 2), d.flip()
    x, axis = d.normal(2, *d.sizes(2, 2, 8), parts), d.pick(1, 2, -2)
    length, onesided = d.maybe(scalar(d.randint(2, 9))), d.flip() * (parts == 1 + inverse)
    length = None if inverse and onesided else length
    signal, window = d.normal(2, 30, 1), d.maybe(d.normal(8))
    return d.pick(
        case("DFT", [x, length], 17, axis=d.maybe(axis), inverse=inverse, onesided=onesided),
        case("DFT", [x, length, d.maybe(scalar(axis))], 20, inverse=inverse, onesided=onesided),
        case("STFT", [signal, scalar(d.randint(1, 5)), window, scalar(8)], 17, onesided=d.flip()),
    )


@sweep
def signal_tables(d):
    name = d.pick("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix")
    if name != "MelWeightMatrix":
        return case(
            name, [scalar(d.randint(2, 20))], 17, periodic=d.flip(), output_datatype=d.pick(1, 11)
        )
    sizes = d.randint(2, 40), d.pick(16, 400, 512), 16000
    return case(name, [*map(scalar, sizes), d.uniform(0, 300), d.uniform(3000, 8000)], 17)


@sweep
def loss(d):
    sizes = d.sizes(d.randint(0, 2))
    inputs = [d.normal(6, 4, *sizes), d.integers(0, 3, 6, *sizes), d.maybe(d.uniform(0.5, 2, 4))]
    name, outputs = d.pick(("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2))
    return case(
        name, inputs, 13, outputs, reduction=d.pick("none", "sum", "mean"), ignore_index=d.maybe(1)
    )
