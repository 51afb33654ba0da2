import itertools

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.support.arrays import INT64_MAX, counting, floats, ints, scalar, text
from tests.support.oracle import Case
from tests.support.rule_checks import assert_case_holds

X = counting(2, 3, 4)
EMPTY = counting(0, 3, 4)
WORDS = text("a", "b", "c", "d").reshape(2, 2)

CASES = {
    "Shape": Case("Shape", [X], opset=7),
    "Shape-part": Case("Shape", [X], {"start": -2, "end": 9}),
    "Shape-scalar": Case("Shape", [scalar(1.0)]),
    "Size-empty": Case("Size", [EMPTY]),
    "Reshape-copies-and-infers": Case("Reshape", [X, ints(0, -1, 2)], opset=7),
    "Reshape-to-scalar": Case("Reshape", [floats(3), ints()]),
    "Reshape-empty": Case("Reshape", [EMPTY, ints(-1, 12)]),
    "Reshape-allowzero": Case("Reshape", [EMPTY, ints(5, 0)], {"allowzero": 1}),
    **{f"Flatten-{axis}": Case("Flatten", [X], {"axis": axis}) for axis in (-3, -1, 0, 1, 3)},
    "Flatten-empty": Case("Flatten", [EMPTY]),
    "Squeeze-attribute": Case("Squeeze", [counting(1, 3, 1)], {"axes": [-1]}, opset=12),
    "Squeeze-input": Case("Squeeze", [counting(1, 3, 1), ints(2, 0)], opset=13),
    "Squeeze-all": Case("Squeeze", [counting(1, 3, 1)]),
    "Squeeze-no-axes": Case("Squeeze", [counting(1, 3, 1), ints()]),
    "Unsqueeze-attribute": Case("Unsqueeze", [X], {"axes": [-1, 0]}, opset=12),
    "Unsqueeze-input": Case("Unsqueeze", [X, ints(4, 1)], opset=13),
    "Unsqueeze-scalar": Case("Unsqueeze", [scalar(3), scalar(0)]),
    "Transpose-default": Case("Transpose", [X]),
    "Transpose": Case("Transpose", [X], {"perm": [1, 2, 0]}),
    "Transpose-scalar": Case("Transpose", [scalar(1.0)]),
    "Concat": Case("Concat", [X, X[:, :1], X[:, :0]], {"axis": -2}),
    "Concat-text": Case("Concat", [WORDS, WORDS], {"axis": 0}),
    "Split-attribute": Case("Split", [X], {"axis": -1, "split": [1, 0, 3]}, opset=12, outputs=3),
    "Split-input": Case("Split", [X, ints(2, 1)], {"axis": 1}, opset=13, outputs=2),
    "Split-evenly": Case("Split", [X], {"axis": 2}, opset=17, outputs=2),
    "Split-unevenly": Case("Split", [counting(7, 2)], {"num_outputs": 3}, opset=18, outputs=3),
    "Split-empty": Case("Split", [EMPTY], opset=13, outputs=2),
    "Expand-both-ways": Case("Expand", [counting(3, 1), ints(2, 1, 4)], opset=8),
    "Expand-fewer-axes": Case("Expand", [X, ints(1)]),
    "Expand-only-rank": Case("Expand", [X, ints(1, 1, 1, 1)]),
    "Expand-to-empty": Case("Expand", [counting(1, 3), ints(0, 3)]),
    "Expand-scalar": Case("Expand", [scalar(2.0), ints()]),
    "Tile": Case("Tile", [X, ints(1, 2, 3)]),
    "Tile-zero-times": Case("Tile", [X, ints(2, 0, 1)]),
    "Tile-text": Case("Tile", [WORDS, ints(2, 1)]),
    "Slice-attributes": Case("Slice", [X], {"starts": [1, -2], "ends": [9, -1]}, opset=9),
    "Slice-inputs": Case("Slice", [X, ints(1), ints(INT64_MAX), ints(-1)], opset=10),
    "Slice-int32": Case("Slice", [X, *(ints(n, dtype=np.int32) for n in (0, 2**31 - 1, 1, 2))]),
    "Slice-empty-backward": Case("Slice", [EMPTY, ints(-1), ints(-9), ints(0), ints(-1)]),
    **{
        f"Slice-{start}:{end}:{step}": Case("Slice", [X, *map(ints, (start, end, 2, step))])
        for start, end, step in itertools.product(
            (-9, -1, 0, 2, 9), (-INT64_MAX, -1, 3, 9), (-1, 1, 3)
        )
    },
    "Pad-attributes": Case("Pad", [X], {"pads": [0, 1, 2, 0, 2, 0], "value": 7.0}, opset=10),
    "Pad-inputs": Case("Pad", [X, ints(0, 1, 2, 0, 2, 0), scalar(7.0)], opset=11),
    "Pad-axes": Case("Pad", [X, ints(1, 2), None, ints(-1)], opset=18),
    "Pad-empty": Case("Pad", [EMPTY, ints(1, 0, 0, 1, 0, 0)]),
    "Pad-only-crops": Case("Pad", [X, ints(0, -1, -1, 0, 0, -2)]),
    **{
        f"Pad-{mode}-{label}": Case("Pad", [X, ints(*pads)], {"mode": mode})
        for mode in ("constant", "reflect", "edge", "wrap")
        for label, pads in (("grows", (0, 2, 1, 0, 1, 3)), ("crops", (0, 0, -1, 0, 0, 2)))
    },
    "CenterCropPad": Case("CenterCropPad", [X, ints(1, 6)], {"axes": [-1, 1]}),
    "DepthToSpace": Case("DepthToSpace", [counting(2, 8, 2, 3)], {"blocksize": 2}, opset=7),
    "DepthToSpace-CRD": Case(
        "DepthToSpace", [counting(2, 8, 2, 3)], {"blocksize": 2, "mode": "CRD"}
    ),
    "SpaceToDepth": Case("SpaceToDepth", [counting(2, 3, 4, 6)], {"blocksize": 2}),
    "Trilu-upper": Case("Trilu", [X, scalar(-1)]),
    "Trilu-lower": Case("Trilu", [X, scalar(1)], {"upper": 0}),
    "Trilu-far": Case("Trilu", [X, scalar(2**40)], {"upper": 0}),
    "ReverseSequence-time-first": Case("ReverseSequence", [X, ints(2, 1, 2)]),
    "ReverseSequence-batch-first": Case(
        "ReverseSequence", [X, ints(0, 3)], {"batch_axis": 0, "time_axis": 1}
    ),
    "ConstantOfShape-default": Case("ConstantOfShape", [ints(2, 0)], opset=9),
    "ConstantOfShape-scalar": Case(
        "ConstantOfShape", [ints()], {"value": numpy_helper.from_array(ints(5))}
    ),
    "Range-integers": Case("Range", [scalar(10), scalar(-3), scalar(-4)]),
    "Range-empty": Case("Range", [scalar(5), scalar(2), scalar(1)]),
    "Range-huge-integers": Case("Range", [scalar(2**60 + 1), scalar(2**60 + 2**20), scalar(2**18)]),
    "Range-floats": Case("Range", [scalar(0.1), scalar(1.0), scalar(0.3)]),
    "EyeLike": Case("EyeLike", [counting(3, 4)], {"k": -1, "dtype": TensorProto.INT64}),
    "OneHot": Case("OneHot", [ints([0, -1], [3, -4]), scalar(3), floats(2, 5)], {"axis": 1}),
    "OneHot-float-indices": Case("OneHot", [floats(1.0, 2.0), floats(3.0), floats(0, 1)]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_agrees_with_onnxruntime(case):
    assert_case_holds(case)
