"""`MatMulNBits` on float32 inputs."""

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.oracle import parse
from tests.support.planning import assert_kernels_agree, kernels_used, planned_operators


def block_layer(depth, columns, bits, block_size, *, centred=False, tail="Relu"):
    rng, blocks = np.random.default_rng(depth), -(-depth // block_size)
    sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block_size}"
    zeros = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    return parse(
        f"""g (float[n, {depth}] x, float[n, {columns}] r) => (float[n, {columns}] y) {{
            product = com.microsoft.MatMulNBits<{sizes}>(x, w, scales{"" if centred else ", zeros"})
            biased = Add(product, b)
            total = Add(biased, r)
            y = {tail}(total)
        }}""",
        opset=20,
        domains={"com.microsoft": 1},
        w=rng.integers(0, 256, (columns, blocks, block_size * bits // 8), np.uint8),
        scales=normal(columns, blocks) / 2**bits,
        b=normal(columns),
        **({} if centred else {"zeros": zeros}),
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "block_size"),
    [
        *((rows, 96, 131, 32) for rows in (1, 2, 3, 4, 13)),
        (1, 1, 1, 16),
        (2, 50, 64, 16),
        (1, 1024, 530, 128),
        (20, 1000, 40, 256),
        (200, 400, 300, 64),
    ],
)
def test_layers_of_any_size(rows, depth, columns, block_size, bits):
    tail = "Gelu" if rows % 2 else "Relu"
    model = block_layer(depth, columns, bits, block_size, centred=columns > 200, tail=tail)
    feeds = {"x": normal(rows, depth), "r": normal(rows, columns)}
    assert planned_operators(model) == ["BlockLinear"]
    assert kernels_used(model, feeds) == {f"kernels.nbits.native.floats.uint{bits}"}
    assert_kernels_agree(model, feeds)


@pytest.mark.parametrize("depth", [512, 500])
def test_a_rows_bits_do_not_depend_on_its_neighbours(depth):
    model = load(block_layer(depth, 70, 4, 32), kernels=True)
    x, r = normal(40, depth), normal(40, 70)
    whole = model.run({"x": x, "r": r})["y"]
    for count in (0, 1, 2, 3, 4, 7):
        part = model.run({"x": x[:count], "r": r[:count]})["y"]
        np.testing.assert_array_equal(part, whole[:count])
