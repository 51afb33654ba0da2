import math

import numpy as np
import pytest

from tenserve_engine import load
from tenserve_engine.ops.fused.formula import STANDARD_OPERATIONS
from tests.support.arrays import normal
from tests.support.oracle import Case, assert_same, parse
from tests.support.planning import assert_kernels_agree, planned_operators

BINARY = {"Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu"}
SPECIAL = np.array([0, 1e-30, 1e-3, 1, 4, 9.5, 87, 88.5, 104, 3e38, np.inf, np.nan], np.float32)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def assert_like_numpy(case):
    expected = load(case.model, optimize=False, kernels=False).run(case.feeds)
    assert planned_operators(case.model) == ["Formula"]
    actual = load(case.model, kernels=True).run(case.feeds)
    assert_same(actual, expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("name", sorted(STANDARD_OPERATIONS - BINARY))
def test_functions_keep_their_special_values(name):
    assert_like_numpy(Case(name, [SPECIAL], opset=24))


@pytest.mark.parametrize("name", sorted(BINARY))
def test_arithmetic_keeps_its_special_values(name):
    assert_like_numpy(Case(name, [np.tile(SPECIAL, (24, 1)), SPECIAL[:, None]]))
    assert_like_numpy(Case(name, [SPECIAL, np.array(-3, np.float32)], constants=(1,)))
    if name != "PRelu":
        assert_like_numpy(Case(name, [np.array(2, np.float32), SPECIAL], constants=(0,)))


@pytest.mark.parametrize(
    ("name", "exact", "reach"),
    [
        ("Exp", np.exp, 87),
        ("Erf", np.vectorize(math.erf), 5),
        ("Tanh", np.tanh, 10),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 80),
    ],
)
def test_functions_are_within_a_few_units_of_the_last_place(name, exact, reach):
    x = np.linspace(-reach, reach, 100_000, dtype=np.float32)
    case = Case(name, [x])
    actual = load(case.model, kernels=True).run(case.feeds)["y0"]
    np.testing.assert_allclose(actual, exact(x.astype(np.float64)), rtol=5 * 2.0**-23)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5000,), (5000,), ()],
        [(2, 3, 40, 41), (3, 1, 1), (2, 1, 40, 1)],
        [(2, 37, 9, 5), (2, 37, 1, 1), (37, 9, 5)],
        [(700, 3), (3,), (700, 1)],
        [(70, 1), (1, 1300), (1,)],
        [(2, 1, 3, 1, 4, 2), (5, 1, 2, 1, 1), (2,)],
        [(), (), ()],
        [(0, 4), (4,), (1, 1)],
    ],
)
def test_chains_that_broadcast(shapes):
    feeds = {name: normal(*shape) for name, shape in zip("abc", shapes, strict=True)}
    inputs = ", ".join(f"float{list(x.shape) or ''} {name}" for name, x in feeds.items())
    model = parse(
        f"""g ({inputs}) => (float[] y) {{
            product = Mul(a, b)
            gate = Sigmoid(product)
            shifted = Sub(product, c)
            gated = Mul(gate, shifted)
            y = Max(gated, a)
        }}"""
    )
    assert planned_operators(model) == ["Formula"]
    assert_kernels_agree(model, feeds)


@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (1, [(2, 20, 9, 9), (2, 1, 9, 9), (2, 0, 9, 9), (2, 33, 9, 9)]),
        (-1, [(50, 1), (50, 1)]),
        (0, [(3000,), (5,)]),
    ],
)
def test_concatenation(axis, shapes):
    case = Case("Concat", [normal(*shape) for shape in shapes], {"axis": axis})
    assert_kernels_agree(case.model, case.feeds, tolerance=0)
