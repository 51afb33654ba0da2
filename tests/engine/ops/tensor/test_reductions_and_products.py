import numpy as np
import pytest

from tests.support.arrays import counting, floats, ints, normal, scalar
from tests.support.oracle import Case
from tests.support.rule_checks import assert_case_holds

X = abs(normal(2, 3, 4))
REDUCTIONS = ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def integers(*shape, scale=50, dtype=np.int32):
    return (normal(*shape) * scale).astype(dtype)


def einsum(equation, *shapes):
    return Case("Einsum", [normal(*shape) for shape in shapes], {"equation": equation})


CASES = {
    f"Reduce{name}-{label}": Case(f"Reduce{name}", inputs, attributes, opset)
    for name in REDUCTIONS
    for first in [13 if name == "Sum" else 18]
    for label, inputs, attributes, opset in (
        ("attribute", [X], {"axes": [-1, 0], "keepdims": 0}, first - 1),
        ("all", [X], {}, first - 1),
        ("input", [X, ints(1)], {}, first),
        ("no-axes", [X, ints()], {"keepdims": 0}, first),
        ("noop", [X, ints()], {"noop_with_empty_axes": 1}, first),
        ("short-rows", [abs(normal(2000, 3)), ints(1)], {"keepdims": 0}, first),
        ("scalar", [scalar(2.0)], {}, first),
        ("empty-batch", [X[:0], ints(1)], {}, first),
        ("int32", [counting(2, 3, dtype=np.int32) + 1, ints(1)], {}, first),
    )
}
CASES |= {
    f"Reduce{name}-of-nothing": Case(f"Reduce{name}", [X[:, :0], ints(1)]) for name in REDUCTIONS
}
CASES |= {
    "ReduceMean-truncates": Case("ReduceMean", [ints(-3, -4, dtype=np.int32)]),
    "ReduceMean-float16": Case("ReduceMean", [np.full(5000, 60, np.float16)]),
    "ReduceMax-bool": Case("ReduceMax", [np.array([[True, False], [False, False]]), ints(1)]),
    "ReduceLogSumExp-large": Case("ReduceLogSumExp", [floats([1e4, 1e4], [-np.inf, 0]), ints(1)]),
    **{
        f"MatMul-{a}-{b}": Case("MatMul", [normal(*a), normal(*b)])
        for a, b in (
            ((3,), (3,)),
            ((3,), (2, 3, 4)),
            ((2, 4, 3), (3,)),
            ((2, 4, 3), (3, 5)),
            ((4, 3), (2, 3, 5)),
            ((2, 1, 4, 3), (5, 3, 2)),
            ((0, 4, 3), (3, 5)),
            ((2, 4, 0), (0, 5)),
        )
    },
    "MatMul-float16": Case("MatMul", [normal(n, 40, dtype=np.float16) for n in (3, 40)]),
    "MatMul-small-integers": Case("MatMul", [integers(2, 3), integers(3, 2)]),
    "MatMul-exact-in-float32": Case("MatMul", [integers(20, 30), integers(30, 20)]),
    "MatMul-wraps": Case("MatMul", [integers(20, 20, scale=1e5), integers(20, 20, scale=1e5)]),
    "MatMul-past-float64": Case("MatMul", [integers(20, 20, scale=1e8, dtype=np.int64) + 1] * 2),
    "Gemm-bias": Case("Gemm", [normal(2, 3), normal(3, 4), normal(4)], opset=7),
    "Gemm-no-bias": Case("Gemm", [normal(2, 3), normal(4, 3)], {"transB": 1}, opset=11),
    "Gemm-scaled": Case(
        "Gemm", [normal(3, 2), normal(3, 4), normal(2, 1)], {"transA": 1, "alpha": 2.0, "beta": 0.5}
    ),
    "Gemm-ignores-nan-bias": Case("Gemm", [normal(2, 3), X[0], floats(np.nan)], {"beta": 0.0}),
    "Gemm-empty-batch": Case("Gemm", [normal(0, 3), normal(3, 4), normal(4)]),
    "Det": Case("Det", [normal(2, 3, 3)]),
    "Det-singular": Case("Det", [np.ones((2, 2), np.float32)]),
    "Einsum-attention": einsum("bhqd,bhkd->bhqk", (2, 3, 20, 16), (2, 3, 24, 16)),
    "Einsum-implicit": einsum("kj,ji", (2, 3), (3, 4)),
    "Einsum-ellipsis": einsum("...ij, ...jk -> ...ik", (2, 3, 4), (1, 4, 5)),
    "Einsum-implicit-ellipsis": einsum("j...i", (2, 3, 4)),
    "Einsum-diagonal": einsum("bii->bi", (2, 3, 3)),
    "Einsum-trace": einsum("ii", (3, 3)),
    "Einsum-three": einsum("ab,bc,cd->ad", (12, 14), (14, 16), (16, 10)),
    "Einsum-scalar": einsum(",i->i", (), (3,)),
    "Einsum-empty": einsum("ij,jk->ik", (0, 3), (3, 2)),
    "Einsum-integers": Case("Einsum", [integers(30, 40), integers(40, 30)], {"equation": "ij,jk"}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_agrees_with_onnxruntime(case):
    assert_case_holds(case)
