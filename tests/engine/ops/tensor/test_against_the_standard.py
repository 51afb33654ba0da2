"""What ONNX Runtime cannot check: it lacks these cases, or is less exact."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tenserve_engine import load
from tenserve_engine.ops.tensor.erf import erf, gelu
from tests.support.arrays import counting, floats, ints, scalar, text
from tests.support.oracle import Case, assert_same

FNUZ = ml_dtypes.float8_e4m3fnuz
TO_FNUZ = {"to": TensorProto.FLOAT8E4M3FNUZ}
ONE_HOT = [ints(-1), scalar(2), floats(0, 1)]

CASES = {
    "infinity-is-nan-before-24": (
        Case("Cast", [floats(np.inf, 1e9)], TO_FNUZ, opset=23),
        floats(np.nan, 240, dtype=FNUZ),
    ),
    "infinity-saturates-from-24": (
        Case("Cast", [floats(np.inf, 1e9)], TO_FNUZ, opset=24),
        floats(240, 240, dtype=FNUZ),
    ),
    **{
        f"power-of-two-{mode}": (
            Case("Cast", [floats(1, 1.25, 1.5)], {"to": 24, "round_mode": mode}, opset=24),
            floats(*expected, dtype=ml_dtypes.float8_e8m0fnu),
        )
        for mode, expected in (("up", (1, 2, 2)), ("down", (1, 1, 1)), ("nearest", (1, 1, 2)))
    },
    "int4-wraps": (
        Case("Cast", [ints(7, 8, -9)], {"to": TensorProto.INT4}),
        ints(7, -8, 7, dtype=ml_dtypes.int4),
    ),
    "bfloat16-to-text": (
        Case("Cast", [floats(1.5, -np.inf, dtype=ml_dtypes.bfloat16)], {"to": TensorProto.STRING}),
        text("1.5", "-INF"),
    ),
    "bfloat16-sums-in-float32": (
        Case("ReduceSum", [np.ones((1024, 2), ml_dtypes.bfloat16), ints(0)]),
        floats([1024, 1024], dtype=ml_dtypes.bfloat16),
    ),
    "negative-class-before-11": (Case("OneHot", ONE_HOT, opset=10), floats([0, 0])),
    "negative-class-from-11": (Case("OneHot", ONE_HOT, opset=11), floats([0, 1])),
    "empty-batch-keeps-its-other-sizes": (
        Case("Reshape", [counting(0, 3, 4), ints(0, -1)]),
        counting(0, 12),
    ),
    "text-is-padded-with-nothing": (Case("Pad", [text("a"), ints(1, 0)]), text("", "a")),
    "reflection-repeats": (
        Case("Pad", [ints(1, 2, 3), ints(5, 0)], {"mode": "reflect"}),
        ints(2, 1, 2, 3, 2, 1, 2, 3),
    ),
    "crop-past-the-end-then-pad": (Case("Pad", [ints(1, 2), ints(-3, 4)]), ints(0, 0, 0)),
    "nonzero-scalar": (Case("NonZero", [scalar(2.0)]), np.zeros((0, 1), np.int64)),
    "nan-ranks-highest": (
        Case("TopK", [floats(1, -np.nan, np.inf, -0.0), ints(2)], outputs=2),
        floats(np.nan, np.inf),
    ),
}


@pytest.mark.parametrize(("case", "expected"), CASES.values(), ids=CASES.keys())
def test_gives_what_the_standard_says(case, expected):
    assert_same(load(case.model).run(case.feeds)["y0"], expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_and_gelu_are_right_to_a_few_roundings(dtype):
    magnitudes = np.concatenate([np.linspace(0, 8, 40_001), np.logspace(-30, 30, 601)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    exact = np.vectorize(math.erf)(x.astype(np.float64))
    gate = np.vectorize(math.erfc)(-x.astype(np.float64) / math.sqrt(2)) / 2
    rounding = 3 * np.finfo(dtype).eps
    assert (abs(erf(x) - exact) <= rounding * abs(exact)).all()
    assert (abs(gelu(x) - x * gate) <= rounding * abs(x)).all()


def test_prelu_applies_a_slope_that_is_not_finite_only_below_zero():
    x = np.tile(np.array([-2, 0, 3], np.float32), (2, 1))
    case = Case("PRelu", [x, np.array([[np.inf], [np.nan]], np.float32)])
    y = load(case.model, optimize=False, kernels=False).run(case.feeds)["y0"]
    np.testing.assert_array_equal(y, [[-np.inf, 0, 3], [np.nan, 0, 3]])
