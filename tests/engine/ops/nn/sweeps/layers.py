"""Normalization, recurrence, quantization, attention, signals and losses."""

import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import scalar
from tests.support.oracle import case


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
