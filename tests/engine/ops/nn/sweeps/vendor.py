"""ONNX Runtime's own attention, normalization, fused and quantized operators."""

import ml_dtypes
import numpy as np

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import ints, scalar
from tests.support.oracle import microsoft


def _padding_masks(d, batch, tokens, keys):
    raw = d.integers(0, 1, batch, tokens, keys, dtype=np.int32)
    raw[..., 0] = 1
    return None, raw, raw[:, 0].copy(), d.integers(1, keys, batch, dtype=np.int32)


@sweep
def projected_attention(d):
    batch, tokens, old = d.sizes(3)
    past = d.maybe(d.normal(2, batch, 2, old, 4))
    keys = tokens if past is None else tokens + old
    widths = d.maybe([8, 8, 6]) if past is None else None
    width, causal = sum(widths or [24]), d.flip()
    ends_and_starts = ints(
        *[keys] * batch, *d.integers(0, (keys - 1) * (1 - causal), batch), dtype=np.int32
    )
    mask = d.pick(*_padding_masks(d, batch, tokens, keys), ends_and_starts)
    bias = d.maybe(d.normal(d.pick(1, batch), d.pick(1, 2), tokens, keys)) if past is None else None
    return microsoft(
        "Attention",
        [d.normal(batch, tokens, 5), d.normal(5, width) / 2, d.normal(width), mask, past, bias],
        outputs=1 if past is None else 2,
        num_heads=2,
        qkv_hidden_sizes=widths,
        unidirectional=causal,
        scale=d.maybe(0.2),
        mask_filter_value=d.maybe(-3.0),
    )


@sweep
def quantized_attention(d):
    batch, tokens = d.sizes(2)
    x, weight = d.quantized(np.uint8, batch, tokens, 8), d.quantized(np.uint8, 8, 24)
    scales = [d.scale(times=0.2), d.scale(*d.pick([], [24]), times=0.2)]
    mask, zeros = (
        d.choice(_padding_masks(d, batch, tokens, tokens)),
        [d.quantized(np.uint8), d.quantized(np.uint8)],
    )
    return microsoft(
        "QAttention",
        [x, weight, d.normal(24), *scales, mask, *zeros],
        num_heads=2,
        unidirectional=d.flip(),
    )


@sweep
def multi_head_attention(d):
    batch, tokens, new, old = d.sizes(4)
    causal, cached = d.flip(), d.random() < 0.25
    new = tokens if causal else new
    past = [None, None] if cached or d.flip() else list(d.normal(2, batch, 2, old, 4))
    keys = new if past[0] is None else new + old
    key_value = d.normal(2, batch, 2, new, 4) if cached else d.normal(2, batch, new, 8)
    mask = d.choice(_padding_masks(d, batch, tokens, keys))
    bias = d.maybe(d.normal(d.pick(1, batch), d.pick(1, 2), tokens, keys))
    return microsoft(
        "MultiHeadAttention",
        [d.normal(batch, tokens, 8), *key_value, d.maybe(d.normal(24)), mask, bias, *past],
        outputs=1 if past[0] is None else 3,
        num_heads=2,
        unidirectional=causal,
        scale=d.maybe(0.2),
    )


@sweep
def group_query_attention(d):
    phase, shared, width = d.pick("prompt", "token", "chunk"), d.pick(1, 2, 4), 32
    batch = 1 if phase == "chunk" else d.randint(1, 3)
    tokens, old = (
        1 if phase == "token" else d.randint(2, 5),
        0 if phase == "prompt" else d.randint(1, 6),
    )
    total = tokens + old
    last = d.integers(1 if phase == "token" else total - 1, total - 1, batch, dtype=np.int32)
    last[0] = total - 1
    parts = [d.normal(batch, tokens, heads * width) for heads in (4, shared, shared)]
    if d.flip():
        parts = [np.concatenate(parts, 2), None, None]
    past = list(d.normal(2, batch, shared, d.pick(old, 12), width))
    rotates, causal = d.flip(), int(d.random() < 0.8)
    tables = list(d.uniform(-1, 1, 2, 12, d.pick(8, 16))) if rotates else [None, None]
    ids = d.maybe(d.integers(0, 7, batch, tokens)) if rotates else None
    bias = d.maybe(d.normal(d.pick(1, batch), d.pick(1, 4), tokens, total))
    return microsoft(
        "GroupQueryAttention",
        [*parts, *past, last, scalar(total, np.int32), *tables, ids, bias, d.maybe(d.normal(4))],
        outputs=3,
        num_heads=4,
        kv_num_heads=shared,
        causal=causal,
        do_rotary=rotates,
        rotary_interleaved=d.flip(),
        local_window_size=d.maybe(d.randint(1, 4)) if causal else None,
        scale=d.maybe(0.2),
        softcap=d.maybe(1.5),
        smooth_softmax=d.pick(None, 0, 1),
    )


@sweep
def rotary_by_position(d):
    (batch, tokens), rotated = d.sizes(2), d.pick(None, 4, 8)
    x = d.pick(d.normal(batch, tokens, 24), d.normal(batch, 3, tokens, 8))
    ids = d.pick(ints(3), d.integers(0, 8, batch, tokens))
    inputs = [x, ids, *d.normal(2, 9, (rotated or 8) // 2)]
    return microsoft(
        "RotaryEmbedding",
        inputs,
        interleaved=d.flip(),
        num_heads=rotated and 3,
        rotary_embedding_dim=rotated,
        scale=d.maybe(2.0),
    )


@sweep
def skip_normalization(d):
    batch, tokens = d.sizes(2)
    x, skip = d.normal(batch, tokens, 8), d.normal(*d.pick([batch], [1], []), tokens, 8)
    name, optional = d.pick(("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1))
    inputs = [x, skip, d.normal(8), *(d.maybe(d.normal(8)) for _ in range(optional))]
    return microsoft(name, inputs, outputs=d.pick(1, 4), epsilon=d.maybe(0.1))


@sweep
def embed_normalization(d):
    batch, tokens = d.sizes(2)
    ids, segment_ids, position_ids = d.integers(0, 4, 3, batch, tokens, dtype=np.int32)
    words, positions, segments = d.normal(3, 5, 8)
    segment_ids, segments = d.pick((segment_ids, segments), (None, None))
    mask = d.maybe(d.integers(0, 1, batch, tokens, dtype=np.int32))
    inputs = [
        ids,
        segment_ids,
        words,
        positions,
        segments,
        *d.normal(2, 8),
        mask,
        d.pick(None, position_ids, position_ids[:1]),
    ]
    return microsoft(
        "EmbedLayerNormalization", inputs, outputs=d.randint(2, 3), epsilon=d.maybe(0.1)
    )


@sweep
def quantized_embed_normalization(d):
    ids, segment_ids, mask = d.integers(0, 1, 3, *d.sizes(2), dtype=np.int32)
    tables = [*d.quantized(np.uint8, 3, 5, 8), *d.quantized(np.uint8, 2, 8)]
    parameters = [d.scale() for _ in tables] + [d.quantized(np.uint8) for _ in tables]
    inputs = [ids, segment_ids, *tables, d.maybe(mask), *parameters]
    return microsoft("QEmbedLayerNormalization", inputs, outputs=2)


@sweep
def fused_activation(d):
    x, bias = d.normal(*d.sizes(2), 5) * 3, d.normal(5)
    activation, parameters = d.pick(
        ("Relu", None), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])
    )
    image = [d.normal(2, 2, 4, 4), d.normal(5, 2, 3, 3), bias, d.maybe(d.normal(2, 5, 2, 2))]
    return d.pick(
        microsoft("Gelu", [x]),
        microsoft("BiasGelu", [x, bias]),
        microsoft("FastGelu", [x, d.maybe(bias)]),
        microsoft("QuickGelu", [x], alpha=d.maybe(1.0)),
        microsoft("FusedConv", image, activation=activation, activation_params=parameters),
        microsoft(
            "FusedGemm",
            [x[0], d.normal(5, 5), bias],
            activation="LeakyRelu",
            activation_alpha=0.3,
            transB=d.flip(),
        ),
    )


@sweep
def fused_matmul(d):
    rank = d.randint(2, 4)
    flags = {
        f"trans{kind}{side}": d.flip() * (rank > 2 or not kind)
        for kind in ("", "Batch")
        for side in "AB"
    }
    return microsoft("FusedMatMul", list(d.normal(2, *[3] * rank)), alpha=d.maybe(0.5), **flags)


@sweep
def matmul_n_bits(d):
    bits, block_size, depth, width = (
        d.pick(2, 4, 8),
        d.pick(16, 32),
        d.pick(16, 50, 96),
        d.randint(1, 9),
    )
    blocks = -(-depth // block_size)
    zeros = d.pick(None, d.quantized(np.uint8, width, -(-blocks * bits // 8)))
    if bits == 4:
        zeros = d.pick(zeros, d.uniform(0, 15, width, blocks))
    packed = d.quantized(np.uint8, width, blocks, block_size * bits // 8)
    scales = d.scale(*d.pick([width, blocks], [width * blocks])) / bits
    inputs = [
        d.normal(*d.sizes(d.randint(1, 2)), depth),
        packed,
        scales,
        zeros,
        None,
        d.maybe(d.normal(width)),
    ]
    return microsoft(
        "MatMulNBits",
        inputs,
        constants=range(1, 6),
        K=depth,
        N=width,
        bits=bits,
        block_size=block_size,
    )


@sweep
def matmul_bnb4(d):
    block_size, depth, width = d.pick(16, 64), d.pick(16, 25, 96), d.randint(1, 9)
    packed = d.quantized(np.uint8, -(-depth * width // 2))
    scales = d.scale(-(-depth * width // block_size))
    return microsoft(
        "MatMulBnb4",
        [d.normal(*d.sizes(d.randint(1, 2)), depth), packed, scales],
        constants=(1, 2),
        K=depth,
        N=width,
        block_size=block_size,
        quant_type=d.flip(),
    )


@sweep
def gather_block_quantized(d):
    indices = d.integers(-5, 4, *d.sizes(d.randint(1, 2)))
    if d.flip():
        bits = d.pick(2, 4, 8)
        zeros = d.maybe(d.quantized(np.uint8, 5, -(-3 * bits // 8)))
        inputs = [d.quantized(np.uint8, 5, 6 * bits), indices, d.scale(5, 3), zeros]
        return microsoft(
            "GatherBlockQuantized", inputs, constants=(0, 2, 3), bits=bits, block_size=16
        )
    blocked = d.flip()
    blocks = (20, 3) if blocked else (2, 40)
    data, zeros = (d.integers(-8, 7, *shape, dtype=ml_dtypes.int4) for shape in ((20, 40), blocks))
    inputs = [data, indices, d.scale(*blocks), d.maybe(zeros)]
    return microsoft(
        "GatherBlockQuantized",
        inputs,
        constants=(0, 2, 3),
        block_size=16,
        gather_axis=d.flip(),
        quantize_axis=blocked,
    )


@sweep
def scaled_integer_product(d):
    dtype, each = d.pick(np.uint8, np.int8), d.pick([], [5])
    a, b, bias = d.quantized(np.uint8, 3, 7), d.weights(dtype, 7, 5), d.maybe(d.normal(5))
    a_zero, b_zero, b_scale = d.quantized(np.uint8), d.quantized(dtype, *each), d.scale(*each)
    output = d.pick([], [d.scale(times=20), d.quantized(np.uint8)])
    gemm = [
        a,
        d.scale(),
        a_zero,
        b.T.copy(),
        b_scale,
        b_zero,
        d.maybe(d.integers(-999, 999, 5, dtype=np.int32)),
        *output,
    ]
    return d.pick(
        microsoft(
            "MatMulIntegerToFloat",
            [a, b, d.scale(), b_scale, a_zero, b_zero, bias],
            constants=[1, 5],
        ),
        microsoft(
            "DynamicQuantizeMatMul", [d.normal(2, 3, 7), b, b_scale, b_zero, bias], constants=[1, 3]
        ),
        microsoft("QGemm", gemm, constants=[3, 5], transB=1, alpha=d.maybe(0.5)),
    )


@sweep
def quantized_lstm(d):
    ways, (steps, batch) = d.randint(1, 2), d.sizes(2)
    each = d.pick([ways], [ways, 12])
    weights = [d.weights(np.int8, ways, depth, 12) for depth in (5, 3)]
    optional = [d.maybe(d.normal(ways, 24)), None, *map(d.maybe, d.normal(2, ways, batch, 3)), None]
    scales = [x for _ in weights for x in (d.scale(*each, times=0.3), np.zeros(each, np.int8))]
    return microsoft(
        "DynamicQuantizeLSTM",
        [d.normal(steps, batch, 5), *weights, *optional, *scales],
        outputs=3,
        hidden_size=3,
        direction="bidirectional" if ways == 2 else d.pick("forward", "reverse"),
    )


@sweep
def qlinear(d):
    dtype = d.pick(np.uint8, np.int8)

    def tensor(*shape):
        return [d.quantized(dtype, *shape), d.scale(), d.quantized(dtype)]

    x, y, last = tensor(2, 3, 4, 5), tensor()[1:], d.flip()
    probabilities = [scalar(1 / 256), scalar(np.iinfo(dtype).min, dtype)]
    softmax = microsoft(
        "QLinearSoftmax", x + probabilities, constants=range(1, 5), axis=d.pick(1, -1)
    )
    softmax.attributes["opset"] = d.pick(11, 13)
    return d.pick(
        microsoft(d.pick("QLinearAdd", "QLinearMul"), x + tensor(*d.pick([5], [2, 3, 1, 1])) + y),
        microsoft("QLinearSigmoid", x + y),
        microsoft("QLinearLeakyRelu", x + y, alpha=0.2),
        softmax,
        microsoft("QLinearGlobalAveragePool", x + y, channels_last=last),
        microsoft(
            "QLinearAveragePool", x + y, channels_last=last, kernel_shape=[2, 3], pads=[1, 0, 0, 1]
        ),
        microsoft("QLinearConcat", y + x + tensor(2, 1, 4, 5), axis=1),
        microsoft("DequantizeLinear", x),
        microsoft("QuantizeLinear", [d.normal(2, 3), *y]),
    )
