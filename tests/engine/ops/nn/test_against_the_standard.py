"""What ONNX Runtime lacks or gets wrong, against onnx's reference or plain arithmetic."""

import io

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

from tenserve_engine import load
from tests.engine.ops.nn.sweeps import SWEEPS, Dice
from tests.support.arrays import floats, ints, normal, scalar
from tests.support.oracle import MODES, assert_same, case, microsoft
from tests.support.rule_checks import assert_rules_hold

dice = Dice(0)


def run(one, mode="plain"):
    return list(load(one.model, **MODES[mode]).run(one.feeds).values())


BY_REFERENCE = {
    "conv-same-dilated": case(
        "Conv", [normal(1, 2, 7), normal(2, 2, 3)], auto_pad="SAME_LOWER", dilations=[2]
    ),
    "conv-float64": case("Conv", [x.astype(float) for x in (normal(1, 2, 5), normal(2, 2, 3))]),
    "col2im-dilated": case(
        "Col2Im", [normal(2, 4, 2), ints(5), ints(2)], strides=[2], dilations=[2]
    ),
    "crop-at-scale-one": case(
        "Resize",
        [normal(5, 6), floats(0.1, 0.2, 0.9, 0.7), floats(0.6, 1)],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    "grid-sample-line": case(
        "GridSample", [normal(2, 2, 5), dice.uniform(-1, 1, 2, 4, 1)], mode="cubic"
    ),
    "one-query-several-new-keys": case(
        "Attention",
        [normal(1, 2, 1, 4), *normal(2, 1, 2, 3, 4), None, *normal(2, 1, 2, 2, 4)],
        23,
        3,
        is_causal=1,
    ),
    "attention-windowed": case(
        "Attention", list(normal(3, 2, 2, 6, 4)), 25, left_window_size=2, right_window_size=1
    ),
    "inverse-real-dft-truncated": case(
        "DFT", [normal(2, 6, 2), scalar(5)], 20, inverse=1, onesided=1
    ),
    "pack-wide-groups": case(
        "Pack",
        [dice.integers(0, 6, 23, 2, dtype=np.uint8)],
        29,
        radix=7,
        group_size=20,
        axis=0,
        output_type=12,
    ),
    "unpack-words": case("Unpack", [dice.quantized(np.uint32, 2, 3), scalar(13)], 29, bits=7),
}


@pytest.mark.parametrize("one", BY_REFERENCE.values(), ids=BY_REFERENCE)
def test_agrees_with_the_reference(one):
    expected = ReferenceEvaluator(one.model).run(None, one.feeds)
    for mode in MODES:
        assert_same(run(one, mode), expected, label=mode)
    assert_rules_hold(one.model, list(one.feeds.values()))


GGUF_BLOCKS = {
    32: {
        "q4_0": 18,
        "q4_1": 20,
        "q5_0": 22,
        "q5_1": 24,
        "q8_0": 34,
        "q8_1": 36,
        "iq4_nl": 18,
        "mxfp4": 17,
    },
    64: {"nvfp4": 36, "q2_0": 18},
    128: {"q1_0": 18},
    256: {
        "q2_k": 84,
        "q3_k": 110,
        "q4_k": 144,
        "q5_k": 176,
        "q6_k": 210,
        "q8_k": 292,
        "iq4_xs": 136,
        "tq1_0": 54,
        "tq2_0": 66,
    },
}


@pytest.mark.parametrize(
    ("name", "elements", "size"),
    [
        (name, elements, size)
        for elements, sizes in GGUF_BLOCKS.items()
        for name, size in sizes.items()
    ],
)
def test_gguf_blocks_decode_exactly(name, elements, size):
    packed = Dice(1).quantized(np.uint8, 200 * size)
    one = case("DequantizePacked", [packed], 29, format=f"gguf:{name}", shape=[100, 2 * elements])
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(one.model).run(None, one.feeds)
    assert_same(run(one), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_integer_products_are_exact_past_float32(mode):
    a, b = (
        dice.integers(250, 255, 3, 3001, dtype=np.uint8),
        dice.integers(-128, -125, 3001, 2, dtype=np.int8),
    )
    zero = scalar(127, np.int8)
    expected = (a.astype(np.int64) @ (b.astype(np.int64) - 127)).astype(np.int32)
    assert_same(run(case("MatMulInteger", [a, b, None, zero], constants=[1, 3]), mode), [expected])
    as_conv = case("ConvInteger", [a[..., None], b.T[..., None], None, zero], constants=[1, 3])
    assert_same(run(as_conv, mode), [expected[..., None]])


def test_group_normalization_was_scaled_by_group_before_opset_21():
    x, scale, bias = normal(2, 6, 3), normal(2), normal(2)
    old = case("GroupNormalization", [x, scale, bias], 18, num_groups=2)
    new = case("GroupNormalization", [x, scale.repeat(3), bias.repeat(3)], 21, num_groups=2)
    assert_same(run(old), ReferenceEvaluator(new.model).run(None, new.feeds))


def test_a_window_that_is_nearly_all_padding_takes_no_time():
    huge = 2**40
    one = case(
        "MaxPool",
        [floats([[1, 3, 2]])],
        outputs=2,
        kernel_shape=[huge],
        strides=[huge],
        pads=[huge - 1] * 2,
    )
    assert_same(run(one), [floats([[1, 3]]), ints([[0, 1]])])


def test_an_even_lrn_window_reaches_further_up():
    x = floats([[1], [2], [3]])
    (y,) = run(case("LRN", [x], size=2, alpha=2.0, beta=1.0, bias=0.0))
    assert_same(y, x / floats([[5], [13], [9]]))


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_large_offset_costs_normalization_no_precision(channels_last):
    x = normal(1, 300, 300, 4).transpose(0, 3, 1, 2) + 1000
    x = x if channels_last else x.copy()
    exact = x.astype(float)
    expected = (exact - exact.mean((2, 3), keepdims=True)) / exact.std((2, 3), keepdims=True)
    (y,) = run(case("InstanceNormalization", [x, floats(1, 1, 1, 1), floats(0, 0, 0, 0)]))
    np.testing.assert_allclose(y, expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_batch_first_layout_only_moves_axes(seed):
    one = SWEEPS["recurrent"](seed)
    one.opset = 14
    y, *states = run(one)
    batched = (0, 5, 6)
    one.inputs = [
        x.swapaxes(0, 1) if i in batched and x is not None else x for i, x in enumerate(one.inputs)
    ]
    one.attributes["layout"] = 1
    assert_same(run(one), [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])
    assert_rules_hold(one.model, list(one.feeds.values()))


def test_packed_heads_mean_the_same_as_separate_ones():
    packed = normal(2, 3, 2, 3, 4)
    query, key, value = (packed[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    expected = run(microsoft("MultiHeadAttention", [query, key, value], num_heads=2))
    for inputs in [packed], [query, packed[:, :, :, 1:]]:
        one = microsoft("MultiHeadAttention", inputs, num_heads=2)
        assert_same(run(one), expected)
        assert_rules_hold(one.model, inputs)


def test_a_padded_chunk_gives_what_its_valid_tokens_give():
    parts, past = normal(3, 1, 4, 8), normal(2, 1, 2, 8, 4)
    rest = [
        *past,
        ints(4, dtype=np.int32),
        scalar(8, np.int32),
        *[None] * 9,
        ints(2, dtype=np.int32),
    ]
    (padded,) = run(microsoft("GroupQueryAttention", [*parts, *rest], num_heads=2, kv_num_heads=2))
    plain = case(
        "Attention",
        [*parts[:, :, :2], None, *past[:, :, :, :3]],
        23,
        3,
        q_num_heads=2,
        kv_num_heads=2,
        is_causal=1,
    )
    assert_same(padded[:, :2], ReferenceEvaluator(plain.model).run(None, plain.feeds)[0])


MANY = 20000
DISTRIBUTIONS = {
    "normal": (case("RandomNormal", [], shape=[MANY], mean=3.0, scale=2.0, seed=1.0), 3, 2),
    "normal-like": (case("RandomNormalLike", [np.zeros(MANY)], seed=1.0), 0, 1),
    "uniform": (
        case("RandomUniform", [], shape=[MANY], low=1.0, high=4.0, seed=1.0),
        2.5,
        0.75**0.5,
    ),
    "uniform-like": (
        case("RandomUniformLike", [np.zeros(MANY, np.int32)], dtype=1, seed=1.0),
        0.5,
        12**-0.5,
    ),
    "bernoulli": (case("Bernoulli", [np.full(MANY, 0.2)], seed=1.0), 0.2, 0.4),
    "multinomial": (
        case(
            "Multinomial", [floats(*[[np.log(4), -np.inf, 0]] * 2)], sample_size=MANY // 2, seed=1.0
        ),
        0.4,
        0.8,
    ),
}


@pytest.mark.parametrize(("one", "mean", "deviation"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_random_operators_draw_from_their_distribution(one, mean, deviation):
    model = load(one.model)
    first, second = (model.run(one.feeds)["y0"] for _ in range(2))
    np.testing.assert_allclose(
        [first.mean(), first.std()], [mean, deviation], atol=0.04 * deviation
    )
    assert (first != second).any()
    assert_same(load(one.model).run(one.feeds)["y0"], first, rtol=0, atol=0)


def encoded(pixels, file_format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format)
    return np.frombuffer(file.getvalue(), np.uint8)


GREY = dice.quantized(np.uint8, 4, 5, 1)
NOTHING = np.empty((0, 0, 3), np.uint8)
IMAGES = {
    "grey-as-colour": (encoded(GREY[..., 0], "PNG"), GREY.repeat(3, 2)),
    "alpha-dropped": (encoded(GREY.repeat(4, 2), "PNG"), GREY.repeat(3, 2)),
    "sixteen-bits": (encoded(GREY[..., 0].astype(np.uint16) * 257, "PNG"), GREY.repeat(3, 2)),
    "truncated": (encoded(GREY[..., 0], "PNG")[:50], NOTHING),
    "not-in-the-standard": (encoded(GREY[..., 0], "GIF"), NOTHING),
}


@pytest.mark.parametrize(("stream", "expected"), IMAGES.values(), ids=IMAGES)
def test_images_as_people_save_them(stream, expected):
    assert_same(run(case("ImageDecoder", [stream])), [expected])


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("weights", [(-20, 20), (-128, 127), (100, 127), (-128, -100)])
def test_integer_convolution_is_exact_however_large_its_sums(zero_point, weights):
    rng = np.random.default_rng(0)
    weight = rng.integers(*weights, (4, 512, 3, 3), np.int8, endpoint=True)
    x = np.where(weight > 0, 255, 0).astype(np.uint8)
    (y,) = run(case("ConvInteger", [x, weight, np.array(zero_point, np.uint8)]))
    sums = np.einsum("nchw,fchw->nf", x.astype(np.int64) - zero_point, weight.astype(np.int64))
    np.testing.assert_array_equal(y[:, :, 0, 0], sums)
