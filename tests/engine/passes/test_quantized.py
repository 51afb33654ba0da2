"""Statically quantized graphs stay in 8 bits where they can, and keep their numbers everywhere."""

import numpy as np
import pytest

from tenserve_engine import RunOptions, load
from tests.support.arrays import normal
from tests.support.oracle import MODES, assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.planning import planned_operators
from tests.support.quantized import FORMS, quantized_network, random_input

INSIDE = {
    "residual": "QuantizedConv MaxPool QuantizedConv QuantizedAveragePool Flatten QuantizedLinear",
    "depthwise": "QuantizedConv QuantizedConv Lookup QuantizedConv",
    "branches": "QuantizedConv QuantizedAveragePool Lookup Lookup Concat QuantizedConv "
    "QuantizedLinear",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", INSIDE)
def test_a_quantized_network_never_leaves_8_bits(name, form):
    model, feeds = quantized_network(name, form), {"x": random_input(name, 3)}
    inside = INSIDE[name].split()
    assert planned_operators(model) == ["QuantizeLinear", *inside, "DequantizeLinear"]
    answers = {mode: load(model, **keywords).run(feeds) for mode, keywords in MODES.items()}
    assert_same(answers["compiled"], answers["optimized"], rtol=0, atol=0)
    # A value on the border between two levels may round either way, and moves those after it.
    for expected in answers["plain"], run_onnxruntime(model, feeds, fuses=form == "qoperator-u8"):
        step = np.diff(np.unique(expected["y"])).min()
        assert_same(answers["optimized"], expected, rtol=0, atol=2.01 * step)


@pytest.mark.parametrize("name", INSIDE)
def test_rows_of_a_quantized_network_keep_their_bits_in_a_batch(name):
    model, x = load(quantized_network(name, "qdq-s8"), kernels=True), random_input(name, 5)
    assert model.batching.safe
    alone = [model.run({"x": row[None]})["y"] for row in x]
    np.testing.assert_array_equal(model.run({"x": x})["y"], np.concatenate(alone))


CONSTANTS = {
    "fine": np.float32(0.0313),
    "coarse": np.float32(0.171),
    "middle": np.uint8(120),
    "signed": np.int8(-7),
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "levels": np.random.default_rng(0).integers(-128, 128, (4, 4, 3, 3), np.int8),
    "matrix": np.random.default_rng(0).integers(-128, 128, (16, 6), np.int8),
    "floats": normal(4, 4, 3, 3),
    "tiny": np.float32(0.003),
    "by_filter": np.float32([0.002, 0.003, 0.004, 0.005]),
    "zeros": np.zeros(4, np.int8),
    "by_column": np.linspace(0.002, 0.004, 16, dtype=np.float32),
    "bias": normal(4),
    "row": normal(16),
    "across": normal(6),
    "positive": np.abs(normal(4)) + 0.5,
    "full": np.int32([2**31 - 9, 9 - 2**31, 0, 5]),
    "dead": np.float32(1e-7),
    "dead_unit": np.float32(1e-7) * np.float32(0.0313),
    "margins": np.array([0, 0, 1, 0, 0, 0, 2, 1]),
    "halves": np.array([2, 2]),
    "rows": np.array([-1, 6]),
}
WEIGHT = "w = DequantizeLinear<axis = 0>(levels, by_filter, zeros); "
# Each reads `x`, which is dequantized, and gives `z`, which is then quantized.
GROUPS = {
    "float-bias-and-clip": (
        WEIGHT + "c = Conv(x, w, bias); z = Clip(c, zero, two)",
        "QuantizedConv",
    ),
    "relu-on-the-same-grid": (
        WEIGHT + "c = Conv(x, w); p = QuantizeLinear(c, coarse, middle); "
        "d = DequantizeLinear(p, coarse, middle); z = Relu(d)",
        "QuantizedConv",
    ),
    "batch-norm": (
        WEIGHT + "c = Conv(x, w); z = BatchNormalization(c, bias, bias, bias, positive)",
        "QuantizedConv",
    ),
    "weights-quantized-in-the-graph": (
        "p = QuantizeLinear(floats, fine, signed); w = DequantizeLinear(p, fine, signed); "
        "z = Conv(x, w)",
        "QuantizedConv",
    ),
    "bias-that-fills-int32": (
        "w = DequantizeLinear(levels, dead); b = DequantizeLinear(full, dead_unit); "
        "z = Conv(x, w, b)",
        "QuantizedConv",
    ),
    "bias-finer-than-the-sums": (
        "w = DequantizeLinear(levels, two); z = Conv(x, w, bias)",
        "IntegerConv QuantizeLinear",
    ),
    "scales-along-the-sum": (
        "w = DequantizeLinear<axis = 1>(levels, by_filter, zeros); z = Conv(x, w)",
        "Formula Conv QuantizeLinear",
    ),
    "padding-with-zero": (WEIGHT + "p = Pad(x, margins); z = Conv(p, w)", "QuantizedConv"),
    "padding-with-one": (
        WEIGHT + "p = Pad(x, margins, one); z = Conv(p, w)",
        "Formula Pad Conv QuantizeLinear",
    ),
    "padding-by-reflection": (
        WEIGHT + 'p = Pad<mode = "reflect">(x, margins); z = Conv(p, w)',
        "Pad QuantizedConv",
    ),
    "float-residual": (
        WEIGHT + "c = Conv<pads = [1, 1, 1, 1]>(x, w); s = Add(c, input); z = Tanh(s)",
        "IntegerConv QuantizeLinear",
    ),
    "transposed-matrix": (
        "w = DequantizeLinear<axis = 0>(matrix, by_column); t = Transpose(w); "
        "p = MatMul(x, t); z = Add(p, row)",
        "QuantizedLinear",
    ),
    "gemm": (
        "w = DequantizeLinear(matrix, tiny, signed); r = Reshape(x, rows); "
        "z = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(r, w, row)",
        "QuantizedLinear",
    ),
    "hard-swish": ("h = HardSigmoid(x); z = Mul(x, h)", "Lookup"),
    "function-of-columns": ("z = Mul(x, across)", "Formula QuantizeLinear"),
    "split-and-add": (
        "a, b = Split<axis = 1>(x, halves); s = Add(a, b); z = Relu(s)",
        "QuantizedAdd",
    ),
    "pool-that-counts-padding": (
        "z = AveragePool<kernel_shape = [3, 2], pads = [1, 1, 1, 0], count_include_pad = 1>(x)",
        "QuantizedAveragePool",
    ),
}


@pytest.mark.parametrize("zero_point", ["middle", "signed"])
@pytest.mark.parametrize(("nodes", "expected"), GROUPS.values(), ids=GROUPS)
def test_group(nodes, expected, zero_point):
    model = parse(
        f"""g (float[n, 4, 6, 6] input) => (uint8[] y) {{
            q = QuantizeLinear(input, fine, {zero_point})
            x = DequantizeLinear(q, fine, {zero_point})
            {nodes.replace(";", "")}
            y = QuantizeLinear(z, coarse, middle)
        }}""",
        **CONSTANTS,
    )
    planned = planned_operators(model)
    assert planned[planned[0] == "QuantizeLinear" :] == expected.split()
    feeds = {"input": normal(3, 4, 6, 6)}
    plain, optimized, compiled = (load(model, **mode).run(feeds)["y"] for mode in MODES.values())
    for actual in optimized, compiled:
        differences = np.abs(actual.astype(int) - plain)
        assert differences.max() <= 1 and differences.mean() < 0.02


@in_every_mode
@pytest.mark.parametrize("zero_point", [np.uint8(100), np.int8(-7), np.int16(0)])
@pytest.mark.parametrize("before", ["Identity", "Sqrt"])
def test_nan_is_quantized_to_the_lowest_level(before, zero_point, mode):
    model = parse(
        f"""g (float[n] x) => (float[n] y) {{
            real = {before}(x)
            q = QuantizeLinear(real, scale, zero)
            y = DequantizeLinear(q, scale, zero)
        }}""",
        opset=21,
        scale=np.float32(0.5),
        zero=zero_point,
    )
    x = np.resize(np.float32([np.nan, 4, np.inf]), 99)
    limits = np.iinfo(zero_point.dtype)
    low, high = ((level - int(zero_point)) / 2 for level in (limits.min, limits.max))
    expected = np.resize(np.float32([low, 4 if before == "Identity" else 2, high]), 99)
    np.testing.assert_array_equal(load(model, **mode).run({"x": x})["y"], expected)
    np.testing.assert_array_equal(run_onnxruntime(model, {"x": x})["y"], expected)


@pytest.mark.parametrize(("level", "product"), [(127, "Linear"), (100, "IntegerLinear")])
def test_a_product_whose_sums_could_overflow_int32_stays_in_floats(level, product):
    depth = 70_000
    model = parse(
        f"""g (uint8[n, {depth}] q) => (float[] y) {{
            x = DequantizeLinear(q, one)
            w = DequantizeLinear(levels, one)
            y = MatMul(x, w)
        }}""",
        one=np.float32(1),
        levels=np.full((depth, 1), level, np.int8),
    )
    for mode in MODES.values():
        y = load(model, **mode).run({"q": np.full((1, depth), 255, np.uint8)})["y"]
        np.testing.assert_allclose(y, [[255 * level * depth]], rtol=1e-3)
    assert planned_operators(model)[-1] == product


def test_a_dynamically_quantized_convolution_is_one_product():
    model = parse(
        """g (float[n, 4, 6, 6] x) => (float[] y) {
            q, x_scale, x_zero = DynamicQuantizeLinear(x)
            sums = ConvInteger<pads = [1, 1, 1, 1]>(q, levels, x_zero, signed)
            real = Cast<to = 1>(sums)
            scale = Mul(x_scale, tiny)
            scaled = Mul(real, scale)
            biased = Add(scaled, by_channel)
            y = Relu(biased)
        }""",
        by_channel=normal(4, 1, 1),
        **CONSTANTS,
    )
    assert planned_operators(model) == ["DynamicQuantizeLinear", "IntegerConv"]
    feeds = {"x": normal(2, 4, 6, 6)}
    plain, optimized, compiled = (load(model, **mode).run(feeds) for mode in MODES.values())
    assert_same(optimized, plain, rtol=0, atol=0)
    assert_same(compiled, plain, rtol=0, atol=0)


@pytest.mark.parametrize("zero_points", ["a_zero, b_zero", "a_zero", '"", b_zero'])
def test_a_product_of_two_quantized_activations_stays_on_kernels(zero_points):
    model = parse(
        f"""g (float[n, 5, 64] a, float[n, 7, 64] b) => (float[] y) {{
            turned = Transpose<perm = [0, 2, 1]>(b)
            a_levels, a_scale, a_zero = DynamicQuantizeLinear(a)
            b_levels, b_scale, b_zero = DynamicQuantizeLinear(turned)
            sums = MatMulInteger(a_levels, b_levels, {zero_points})
            y = Cast<to = 1>(sums)
        }}"""
    )
    compiled = load(model, kernels=True)
    # Each shift moves the zero points, which a replayed tape must follow.
    for shift in 0, 2, -1, 9:
        feeds = {"a": normal(2, 5, 64) + shift, "b": normal(2, 7, 64) - shift}
        assert_same(compiled.run(feeds), run_onnxruntime(model, feeds), rtol=0, atol=0)
    steps = compiled.run(feeds, options=RunOptions(profile=True)).profile
    assert [step.kernel for step in steps][-3:] == [*["int8.dequantize"] * 2, "gemm.batched"]
