"""`MatMulNBits` on inputs that are rounded to int8, and dense layers with 16-bit weights."""

import ml_dtypes
import numpy as np
import pytest

from tenserve_engine import RunOptions, load
from tenserve_engine.kernels.nbits import halves, integers
from tenserve_engine.ops.microsoft.block_quantized import MatMulNBits
from tests.support.arrays import normal
from tests.support.oracle import assert_same, parse, run_onnxruntime
from tests.support.planning import assert_kernels_agree


def kernel_of(model, feeds):
    (step,) = model.run(feeds, options=RunOptions(profile=True)).profile
    return step.kernel


class Layer:
    """`Relu(MatMulNBits(x) + b + r)`, and what rounding each 32 inputs to int8 makes of it."""

    def __init__(self, depth, columns, bits=4, block_size=32, *, zeros=False, level=4, codes=None):
        rng, blocks = np.random.default_rng(depth), -(-depth // block_size)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
        shape = columns, blocks, block_size * bits // 8
        weights = {
            "w": rng.integers(0, 256, shape, np.uint8) if codes is None else np.full(shape, codes),
            "scales": normal(columns, blocks) / 2**bits,
        }
        if zeros:
            weights["zeros"] = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
        self.matrix = MatMulNBits(**sizes).weights(*weights.values()).dequantized().T
        self.bias = normal(columns)
        attributes = ", ".join(f"{k} = {v}" for k, v in {**sizes, "accuracy_level": level}.items())
        self.file = parse(
            f"""g (float[n, {depth}] x, float[n, {columns}] r) => (float[n, {columns}] y) {{
                product = com.microsoft.MatMulNBits<{attributes}>(x, {", ".join(weights)})
                biased = Add(product, b)
                total = Add(biased, r)
                y = Relu(total)
            }}""",
            domains={"com.microsoft": 1},
            b=self.bias,
            **weights,
        )

    def feeds(self, rows):
        return {"x": normal(rows, len(self.matrix)), "r": normal(rows, len(self.bias))}

    def expected(self, feeds):
        groups = feeds["x"].reshape(len(feeds["x"]), -1, 32)
        largest = np.abs(groups).max(-1, keepdims=True).clip(1e-30)
        levels = np.rint(groups * (np.float32(127) / largest))
        x = (levels * largest.astype(float) / 127).reshape(feeds["x"].shape)
        return {"y": np.maximum(x @ self.matrix + self.bias + feeds["r"], 0).astype(np.float32)}


@pytest.fixture(
    params=[("pairs", 4), ("dots", 4), ("pairs", 2), ("dots", 8)], ids=lambda x: f"{x[0]}{x[1]}"
)
def bits(request, monkeypatch):
    """Each method runs on any CPU, with its instructions spelled out where they are lacking."""
    method, bits = request.param
    monkeypatch.setattr(integers, "method_for", lambda _: method)
    return bits


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "block_size", "zeros"),
    [
        (1, 32, 1, 32, False),
        (1, 576, 530, 32, False),
        (7, 96, 131, 32, True),
        (8, 160, 64, 128, False),
        (101, 320, 70, 64, True),
    ],
)
def test_layers_of_any_size(rows, depth, columns, block_size, zeros, bits):
    layer = Layer(depth, columns, bits, block_size, zeros=zeros)
    feeds = layer.feeds(rows)
    assert kernel_of(load(layer.file, kernels=True), feeds) == "nbits.int8_inputs"
    assert_kernels_agree(layer.file, feeds, layer.expected(feeds))


def test_the_largest_levels_do_not_overflow(bits):
    layer = Layer(64, 40, bits, codes=np.uint8(255))
    feeds = layer.feeds(3) | {"x": np.float32([[5] * 64, [-5] * 64, [0] * 64])}
    assert_same(load(layer.file, kernels=True).run(feeds), layer.expected(feeds), atol=1e-4)


def test_a_rows_bits_depend_on_no_other_row(bits):
    layer = Layer(128, 70, bits)
    model, feeds = load(layer.file, kernels=True), layer.feeds(110)
    feeds["x"][[1, 2, 3], [0, 40, 127]] = np.nan, np.inf, 1e30
    whole = model.run(feeds)["y"]
    assert np.isnan(whole[1:3]).all() and np.isfinite(np.delete(whole, [1, 2], 0)).all()
    for start, stop in (0, 0), (0, 1), (3, 5), (4, 12), (50, 110):
        part = model.run({name: x[start:stop] for name, x in feeds.items()})["y"]
        np.testing.assert_array_equal(part, whole[start:stop])


def test_rounding_costs_no_more_than_it_does_onnxruntime():
    layer = Layer(576, 200)
    feeds = layer.feeds(16)
    feeds["x"][:, 7] *= 50
    exact = load(layer.file, kernels=False).run(feeds)["y"]
    ours, theirs = load(layer.file, kernels=True).run(feeds), run_onnxruntime(layer.file, feeds)
    floor = 0.005 * np.linalg.norm(exact)
    assert np.linalg.norm(ours["y"] - exact) < max(1.1 * np.linalg.norm(theirs["y"] - exact), floor)


@pytest.mark.parametrize("form", [{"level": 0}, {"level": 3}, {"block_size": 16}, {"depth": 48}])
def test_other_layers_keep_their_inputs_in_float32(form):
    layer = Layer(**{"depth": 64, "columns": 8} | form)
    model, feeds = load(layer.file, kernels=True), layer.feeds(2)
    assert kernel_of(model, feeds) == "nbits.float_inputs"
    assert_same(model.run(feeds), load(layer.file, kernels=False).run(feeds))


def dense(weight):
    depth, columns = weight.shape
    text = f"g (float[n, {depth}] x) => (y) {{ p = MatMul(x, w) s = Add(p, b) y = Tanh(s) }}"
    return parse(text, w=weight, b=np.linspace(-1, 1, columns, dtype=np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_in_16_bits_give_the_same_bits_from_half_the_memory(dtype):
    weight = (normal(402, 330) / 20).astype(dtype).astype(np.float32)
    weight[5, 5] = 2.0**-24
    wide = weight.copy()
    wide[-1, -1] = np.nextafter(wide[-1, -1], 9)
    narrow_model, wide_model = (load(dense(w), kernels=True) for w in (weight, wide))
    for rows in 1, 3, 8, 50:
        feeds = {"x": normal(rows, 402)}
        expected = wide_model.run(feeds)["y"][:, :-1]
        np.testing.assert_array_equal(narrow_model.run(feeds)["y"][:, :-1], expected)
    assert kernel_of(wide_model, feeds) == "gemm.dense"
    if dtype is not np.float16 or "float16" in halves.FORMATS:
        assert kernel_of(narrow_model, feeds) == f"nbits.{np.dtype(dtype).name}"
        assert sum(wide_model.memory()) - sum(narrow_model.memory()) > weight.nbytes * 0.45
    assert_kernels_agree(dense(weight), feeds)
