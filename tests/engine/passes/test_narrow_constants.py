"""Large tables and weights that a file widens whole are never held as float32."""

import ml_dtypes
import numpy as np
import pytest

from tenserve_engine import InputError, load
from tests.support.arrays import ints, normal
from tests.support.oracle import assert_agrees_with_onnxruntime, parse
from tests.support.planning import planned_operators

ROWS, WIDTH = 500, 272
WIDE_BYTES = 4 * ROWS * WIDTH
GRIDS = {
    "one-scale": ((), ""),
    "by-row": ((ROWS,), "<axis = 0>"),
    "by-column": ((WIDTH,), "<axis = 1>"),
    "row-blocks": ((ROWS, 9), "<axis = 1, block_size = 32>"),
    "column-blocks": ((8, WIDTH), "<axis = 0, block_size = 64>"),
}
FEEDS = {"ids": ints(3, ROWS - 1, -2, 3).reshape(2, 2), "x": normal(2, 3, WIDTH)}
LOOK_UP = "y = Gather(table, ids)"
HEAD = "weight = Transpose(table) y = MatMul(x, weight)"
TIED = "rows = Gather(table, ids) weight = Transpose(table) y = MatMul(rows, weight)"


def model_of(widening, body, **weights):
    signature = f"(int64[b, s] ids, float[n, m, {WIDTH}] x) => (y)"
    return parse(f"g {signature} {{ {widening} {body} }}", 21, **weights)


def quantized(grid, body, dtype=np.int8, zero_point=True):
    (shape, attributes), rng = GRIDS[grid], np.random.default_rng(0)
    bounds = ml_dtypes.iinfo(dtype)

    def levels(shape):
        return np.asarray(rng.integers(bounds.min, bounds.max + 1, shape)).astype(dtype)

    weights = {"levels": levels((ROWS, WIDTH)), "scale": normal(*shape) / 2**bounds.bits / 4}
    weights |= {"zero": levels(shape)} if zero_point else {}
    return model_of(f"table = DequantizeLinear{attributes}({', '.join(weights)})", body, **weights)


def assert_narrow(file):
    assert_agrees_with_onnxruntime(file, FEEDS)
    model = load(file, kernels=True)
    before = sum(model.memory())
    model.prepare()
    assert sum(model.memory()) - before < 0.7 * WIDE_BYTES


@pytest.mark.parametrize("grid", ["one-scale", "by-row", "by-column", "row-blocks"])
def test_rows_are_looked_up_before_they_are_dequantized(grid):
    assert_narrow(quantized(grid, LOOK_UP, zero_point=grid != "by-column"))


@pytest.mark.parametrize(
    ("grid", "dtype", "zero_point"),
    [
        ("one-scale", np.uint8, True),
        ("by-row", np.int8, False),
        ("row-blocks", ml_dtypes.int4, False),
        ("row-blocks", ml_dtypes.uint4, True),
    ],
)
def test_an_output_head_that_is_tied_to_its_table(grid, dtype, zero_point):
    file = quantized(grid, TIED, dtype, zero_point)
    assert planned_operators(file)[-1] == "BlockLinear"
    assert_narrow(file)


def test_a_float16_table_and_head():
    table = (normal(ROWS, WIDTH) / 8).astype(np.float16)
    assert_narrow(model_of("table = Cast<to = 1>(halves)", LOOK_UP, halves=table))
    tied = model_of("table = Cast<to = 1>(halves)", TIED, halves=table)
    assert planned_operators(tied) == ["Gather", "Cast", "Linear"]
    assert_agrees_with_onnxruntime(tied, FEEDS)


@pytest.mark.parametrize(
    ("grid", "body", "operator"),
    [
        ("column-blocks", LOOK_UP, "Gather"),
        ("by-row", "y = Gather<axis = 1>(table, first)", None),
        ("by-column", HEAD, "Linear"),
    ],
)
def test_scales_that_lie_the_other_way_are_folded(grid, body, operator):
    file = quantized(grid, "first = Constant<value_ints = [0]>() " + body)
    assert planned_operators(file) == ([operator] if operator else [])
    assert_agrees_with_onnxruntime(file, FEEDS)


def test_an_index_outside_the_table_is_still_refused():
    with pytest.raises(InputError, match=f"Gather.*{ROWS}"):
        load(quantized("row-blocks", LOOK_UP)).run({"ids": np.full((1, 1), ROWS)})
