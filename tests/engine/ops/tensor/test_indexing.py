import tracemalloc

import numpy as np
import pytest

from tenserve_engine.ops.tensor.gathering import gather
from tests.support.arrays import counting, floats, ints, normal, scalar, text, unaligned
from tests.support.oracle import Case
from tests.support.rule_checks import assert_case_holds

X = counting(2, 3, 4)
PICKS = ints([[0, -1], [2, 2], [1, 0]], [[3, 1], [-4, 2], [0, 3]])
DISTINCT = ints([[0, -1], [2, 1], [1, 0]], [[3, 1], [-4, 2], [0, 3]])
TIES = np.round(normal(3, 600) * 3)

CASES = {
    **{f"Gather-{a}": Case("Gather", [X, ints([1, 0], [-1, 1])], {"axis": a}) for a in (0, 1, -1)},
    "Gather-scalar": Case("Gather", [X, scalar(-1)], {"axis": 1}, opset=7),
    "Gather-to-scalar": Case("Gather", [ints(4, 5), scalar(1, np.int32)]),
    "Gather-text": Case("Gather", [text("a", "b"), scalar(1)]),
    "Gather-nothing": Case("Gather", [X, ints()], {"axis": 1}),
    "GatherElements": Case("GatherElements", [X, PICKS], {"axis": -1}),
    "GatherElements-smaller": Case("GatherElements", [X, PICKS[:1, :2]], {"axis": 2}),
    "GatherElements-nothing": Case("GatherElements", [X, PICKS[:0]], {"axis": 2}),
    "GatherND-slices": Case("GatherND", [X, ints([[1, -1]], [[0, 2]])], opset=11),
    "GatherND-one-element": Case("GatherND", [X, ints(1, 2, 3)]),
    "GatherND-one-slice": Case("GatherND", [X, ints(1)]),
    "GatherND-batch": Case("GatherND", [X, ints([[2], [0]], [[1], [1]])], {"batch_dims": 1}),
    "GatherND-two-batch-axes": Case("GatherND", [X, PICKS[..., :1]], {"batch_dims": 2}),
    "GatherND-nothing": Case("GatherND", [X, PICKS[:, :0, :1]], {"batch_dims": 1}),
    "Scatter": Case("Scatter", [X, DISTINCT, normal(2, 3, 2)], {"axis": 2}, opset=9),
    "ScatterElements": Case("ScatterElements", [X, DISTINCT, normal(2, 3, 2)], {"axis": -1}, 11),
    "ScatterElements-smaller": Case("ScatterElements", [X, ints([[1, 0]]), normal(1, 1, 2)]),
    "ScatterND-slices": Case("ScatterND", [X, ints([1, -1], [0, 1]), normal(2, 4)], opset=11),
    "ScatterND-one-element": Case("ScatterND", [X, ints(1, 2, 3), scalar(-1.0)]),
    "ScatterND-nothing": Case("ScatterND", [X, np.zeros((0, 1), np.int64), normal(0, 3, 4)]),
    **{
        f"{name}-{reduction}": Case(name, [X, *operands], {"reduction": reduction, **attributes})
        for reduction in ("add", "mul", "max", "min")
        for name, operands, attributes in (
            ("ScatterElements", [PICKS, normal(2, 3, 2) * 9], {"axis": 2}),
            ("ScatterND", [ints([1], [-1], [0]), normal(3, 3, 4) * 9], {}),
        )
    },
    "NonZero": Case("NonZero", [X % 3]),
    "NonZero-nan": Case("NonZero", [floats(0, np.nan, -0.0)]),
    "NonZero-empty": Case("NonZero", [X[:0]]),
    "Compress-flat": Case("Compress", [X, np.array([False, True, True])], opset=9),
    "Compress-axis": Case("Compress", [X, np.array([True, False, True])], {"axis": -1}),
    **{
        f"Unique-{label}-{order}": Case("Unique", [x], {"sorted": order, **axis}, outputs=4)
        for order in (0, 1)
        for label, x, axis in (
            ("flat", PICKS, {}),
            ("slices", floats([2, 1, 2, -1], [3, 0, 3, 0]), {"axis": -1}),
            ("text", text("b", "a", "b"), {}),
        )
    },
    **{
        f"{name}-{label}": Case(name, [x], attributes, opset)
        for name in ("ArgMax", "ArgMin")
        for label, x, attributes, opset in (
            ("default", PICKS.astype(np.float32), {}, 7),
            ("last", TIES, {"axis": -1, "select_last_index": 1, "keepdims": 0}, 12),
            ("to-scalar", ints(3, 9, 9, 3, dtype=np.int32), {"keepdims": 0}, 21),
            ("empty-batch", normal(0, 3), {"axis": 1}, 21),
        )
    },
    "TopK-attribute": Case("TopK", [normal(3, 5)], {"k": 2}, opset=9, outputs=2),
    "TopK-input": Case("TopK", [normal(5, 3), ints(2)], {"axis": 0}, opset=10, outputs=2),
    "TopK-none": Case("TopK", [normal(3, 5), ints(0)], outputs=2),
    "TopK-short-ties": Case("TopK", [TIES[:, :20], ints(9)], outputs=2),
    "TopK-long-ties": Case("TopK", [TIES, ints(50)], outputs=2),
    "TopK-long-smallest": Case("TopK", [TIES.T, ints(50)], {"largest": 0, "axis": 0}, outputs=2),
    "TopK-long-distinct": Case("TopK", [normal(2, 900, dtype=np.float64), ints(5)], outputs=2),
    "TopK-extreme-integers": Case("TopK", [ints(-(2**63), 2**63 - 1, 0), ints(3)], outputs=2),
    **{
        f"CumSum-{exclusive}-{reverse}": Case(
            "CumSum", [X, scalar(-2, np.int32)], {"exclusive": exclusive, "reverse": reverse}
        )
        for exclusive in (0, 1)
        for reverse in (0, 1)
    },
    "CumSum-int32": Case("CumSum", [counting(5, dtype=np.int32), ints(0)]),
    "CumSum-empty": Case("CumSum", [X[:0], scalar(0)], {"exclusive": 1}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_agrees_with_onnxruntime(case):
    assert_case_holds(case)


@pytest.mark.parametrize("arrange", [unaligned, np.asfortranarray, np.asarray])
def test_gather_does_not_copy_its_table(arrange):
    table = arrange(counting(4000, 256))
    tracemalloc.start()
    try:
        rows = gather(table, ints([7, -1]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows[0, :, 0].tolist() == [7 * 256, 3999 * 256]
    assert peak < table.nbytes / 10
