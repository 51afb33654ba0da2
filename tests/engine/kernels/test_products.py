import numpy as np
import pytest

from tenserve_engine import InputError, load
from tests.support.arrays import normal
from tests.support.oracle import Case, assert_same, parse
from tests.support.planning import assert_kernels_agree, planned_operators

# Around the sizes of a tile, a panel, a block of depth and a task.
SIZES = [
    *((rows, 37, 131) for rows in (1, 2, 3, 4, 5, 6, 7, 13, 50)),
    *((9, 20, columns) for columns in (1, 7, 8, 9, 16, 24, 63, 64, 65)),
    (1, 1, 1),
    (1, 900, 530),
    (3, 900, 530),
    (20, 1000, 40),
    (401, 3, 5),
    (200, 400, 300),
    (0, 5, 3),
]


def dense(depth, columns, tail, residual_shape):
    return parse(
        f"""g (float[n, {depth}] x, float{residual_shape} r) => (float[n, {columns}] y) {{
            product = MatMul(x, w)
            biased = Add(product, b)
            total = Add(r, biased)
            y = {tail}(total)
        }}""",
        opset=20,
        w=normal(depth, columns),
        b=normal(columns),
    )


@pytest.mark.parametrize("tail", ["Relu", "Gelu"])
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_dense_layers_of_any_size(rows, depth, columns, tail):
    model = dense(depth, columns, tail, f"[n, {columns}]")
    assert planned_operators(model) == ["Linear"]
    assert_kernels_agree(model, {"x": normal(rows, depth), "r": normal(rows, columns)})


@pytest.mark.parametrize(("rows", "residual_rows"), [(5, 1), (1, 5)])
def test_a_residual_that_turns_out_to_broadcast(rows, residual_rows):
    model = dense(8, 20, "Tanh", "[other, 20]")
    assert_kernels_agree(model, {"x": normal(rows, 8), "r": normal(residual_rows, 20)})


def test_a_rows_bits_do_not_depend_on_its_neighbours():
    model = load(dense(500, 70, "Gelu", "[n, 70]"), kernels=True)
    x, r = normal(40, 500), normal(40, 70)
    whole = model.run({"x": x, "r": r})["y"]
    for count in (1, 2, 3, 4, 7):
        part = model.run({"x": x[:count], "r": r[:count]})["y"]
        np.testing.assert_array_equal(part, whole[:count])
    x[1:] = np.nan
    spoiled = model.run({"x": x, "r": r})["y"]
    np.testing.assert_array_equal(spoiled[0], whole[0])
    assert np.isnan(spoiled[1:]).all()


def test_a_wrong_depth_is_refused_before_the_kernel_runs():
    model = parse("g (float[n, k] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(3, 4))
    with pytest.raises(InputError, match=r"MatMul.*size 3.*\[2, 5\]"):
        load(model, kernels=True).run({"x": normal(2, 5)})


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((2, 3, 13, 9), (2, 3, 9, 33)),
        ((2, 1, 4, 6), (3, 6, 17)),
        ((2, 3, 2, 5, 4), (2, 1, 2, 4, 5)),
        ((300, 70), (70, 130)),
        ((7,), (2, 7, 3)),
        ((2, 0, 4), (4, 3)),
    ],
)
def test_products_of_two_inputs(a, b):
    case = Case("MatMul", [normal(*a), normal(*b)])
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 300), (7, 33, 19), (20, 2000, 40)])
def test_integer_products_are_exact_at_the_extremes(rows, depth, columns, x_type, w_type):
    def extreme(kind, *shape):
        limits = np.iinfo(kind)
        return np.random.default_rng(depth).choice([limits.min, limits.max, 3], shape).astype(kind)

    x, w, zeros = (
        extreme(x_type, rows, depth),
        extreme(w_type, depth, columns),
        extreme(w_type, columns),
    )
    model = parse(
        f"""g ({np.dtype(x_type)}[n, {depth}] x, {np.dtype(x_type)} zero) => (float[n, m] y) {{
            sums = MatMulInteger(x, w, zero, zeros)
            real = Cast<to = 1>(sums)
            y = Mul(real, scale)
        }}""",
        w=w,
        zeros=zeros,
        scale=np.float32(0.5),
    )
    assert planned_operators(model) == ["IntegerLinear"]
    exact = (x.astype(np.int64) - 5) @ (w.astype(np.int64) - zeros)
    expected = {"y": exact.astype(np.float32) / 2}
    assert_kernels_agree(model, {"x": x, "zero": x_type(5)}, expected, tolerance=0)


@pytest.mark.parametrize(
    "x", [normal(3, 5), normal(700, 333), -np.abs(normal(9)), np.zeros(4, np.float32), normal()]
)
def test_dynamic_quantization_matches_numpy_to_the_bit(x):
    case = Case("DynamicQuantizeLinear", [x], outputs=3)
    expected = load(case.model, kernels=False).run(case.feeds)
    assert_same(load(case.model, kernels=True, threads=3).run(case.feeds), expected, rtol=0, atol=0)
