"""Large arrays take quicker routes than small ones, which depend on how they lie in memory."""

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import ints, normal
from tests.support.oracle import Case, assert_same, run_onnxruntime

SHAPE = (2, 12, 33, 20)
LAYOUTS = {
    "channels-first": lambda x: x,
    "channels-last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "column-major": np.asfortranarray,
    "spaced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
}

X, SCALE, BIAS = normal(*SHAPE), normal(12), normal(12)
PICKS = np.random.default_rng(0).integers(-12, 12, (2, 9, 33, 20))
REPEATED_PICKS = np.broadcast_to(PICKS[:1, :, :1, :1], PICKS.shape)

CASES = {
    **{
        f"{name}-{axes}-{keepdims}": Case(name, [X, ints(*axes)], {"keepdims": keepdims})
        for name in ("ReduceSum", "ReduceMax")
        for axes in ((0,), (1,), (3,), (2, 3), (0, 1), (0, 2, 3), (0, 1, 2, 3))
        for keepdims in (0, 1)
    },
    "sum-of-one": Case("ReduceSum", [X[:1], ints(0)], {"keepdims": 0}),
    **{name: Case(name, [X]) for name in ("GlobalAveragePool", "GlobalMaxPool", "Elu")},
    **{
        f"{name}-{axis}": Case(name, [X], {"axis": axis})
        for name in ("Softmax", "LogSoftmax")
        for axis in (1, -1)
    },
    "PRelu": Case("PRelu", [X, SCALE[:, None, None]]),
    "instances": Case("InstanceNormalization", [X, SCALE, BIAS]),
    "volumes": Case("InstanceNormalization", [X.reshape(2, 12, 3, 11, 20), SCALE, BIAS]),
    "groups": Case("GroupNormalization", [X, SCALE, BIAS], {"num_groups": 3}),
    **{
        f"pad-{mode}": Case("Pad", [X, ints(0, 1, 2, 0, 0, 0, 1, 3)], {"mode": mode})
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    **{
        f"depth-{mode}": Case("DepthToSpace", [X], {"blocksize": 2, "mode": mode})
        for mode in ("DCR", "CRD")
    },
    "gather": Case("GatherElements", [X, PICKS.astype(np.int32)], {"axis": 1}),
    "gather-repeated": Case("GatherElements", [X, REPEATED_PICKS], {"axis": -3}),
    "scatter-repeated": Case(
        "ScatterElements", [X, REPEATED_PICKS, X[:, :9]], {"axis": 1, "reduction": "add"}
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_the_same_in_every_memory_order(name):
    case = CASES[name]
    expected = run_onnxruntime(case.model, case.feeds)
    model = load(case.model, optimize=False, kernels=False)
    for layout, arrange in LAYOUTS.items():
        x = arrange(case.feeds["x0"].copy())
        x.flags.writeable = False
        assert_same(model.run(case.feeds | {"x0": x}), expected, atol=1e-4, label=layout)
