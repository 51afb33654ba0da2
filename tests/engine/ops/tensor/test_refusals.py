"""What numpy would accept, or explain badly, is refused with its cause."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from tenserve_engine import EngineError, RunOptions, load
from tests.support.arrays import counting, floats, ints, scalar, text
from tests.support.oracle import MODES, Case

X = counting(2, 3)
IMAGE = counting(1, 3, 3, 4)
HUGE = 2**20

REFUSALS = [
    (Case("Add", [X, floats(1, 2)]), "shapes [2, 3] and [2] do not broadcast"),
    (Case("Mul", [X, X.astype(np.float64)]), "float32 and float64"),
    (Case("Div", [ints(1, 2), ints(1, 0)]), "an integer is divided by zero"),
    (Case("Mod", [ints(1), ints(0)]), "an integer is divided by zero"),
    (Case("Where", [X > 0, X, floats(1, 2)]), "[2, 3] and [2, 3] and [2] do not broadcast"),
    (Case("BitShift", [ints(1, dtype=np.uint8)] * 2, {"direction": "UP"}), "direction is 'UP'"),
    (Case("Clip", [X, X[0]]), "min must be one value, but has shape [3]"),
    (Case("PRelu", [X[0], X]), "shape [2, 3], which does not broadcast to [3]"),
    (Case("Gelu", [X], {"approximate": "fast"}), "use one of 'none', 'tanh'"),
    (Case("SwiGLU", [X, X[0]], opset=28), "shapes [2, 3] and [3] must be equal"),
    (Case("Dropout", [X, scalar(1.0), scalar(True)]), "ratio is 1.0"),
    (Case("Cast", [text("seven")], {"to": TensorProto.FLOAT}), "'seven' is not a number"),
    (Case("Cast", [text("inf")], {"to": TensorProto.INT64}), "'inf' is not a number"),
    (Case("BitCast", [X], {"to": TensorProto.INT64}, opset=26), "differ in width"),
    (Case("Reshape", [X, ints(4, -1)]), "cannot reshape [2, 3] to [4, -1]"),
    (Case("Reshape", [X, ints(3, -2)]), "it must be -1"),
    (Case("Reshape", [X, ints(2, 3, 0)]), "the input has no such axis"),
    (Case("Flatten", [X], {"axis": 3}), "axis 3 is outside a tensor of rank 2"),
    (Case("Squeeze", [X, ints(1)]), "cannot squeeze axes [1] of shape [2, 3]"),
    (Case("Unsqueeze", [X, ints(0, -4)]), "name an axis twice"),
    (Case("Transpose", [X], {"perm": [0, 0]}), "perm [0, 0] must name each axis"),
    (Case("Concat", [X, X.T], {"axis": 0}), "cannot join shapes [2, 3] and [3, 2]"),
    (Case("Concat", [X, X.astype(np.int64)], {"axis": 0}), "float32 and int64"),
    (Case("Split", [X, ints(1, 1)], {"axis": 1}, outputs=2), "axis 1 of size 3 into [1, 1]"),
    (Case("Split", [X], {"axis": 1}, opset=13, outputs=2), "cannot split axis 1 of size 3"),
    (Case("Split", [X, ints(1, 1, 1)], {"axis": 1}, outputs=2), "3 sizes for 2 outputs"),
    (Case("Expand", [X, ints(2, 2)]), "shapes [2, 3] and [2, 2] do not broadcast"),
    (Case("Expand", [X, ints(-1, 3)]), "must not be negative"),
    (Case("Tile", [X, ints(2)]), "one entry per axis of [2, 3]"),
    (Case("Slice", [X, ints(0), ints(1), ints(0), ints(0)]), "a step is 0"),
    (Case("Slice", [X, ints(0, 0), ints(1)]), "must be equally long"),
    (Case("Slice", [X, ints(0, 0), ints(1, 1), ints(1, -1)]), "name an axis twice"),
    (Case("Pad", [X, ints(1, 1)]), "two entries for each of 2 axes"),
    (Case("Pad", [X, ints(-3, 0, 0, 0)]), "remove more than shape [2, 3] holds"),
    (Case("Pad", [X[:0], ints(1, 0, 0, 0)], {"mode": "edge"}), "which is empty"),
    (Case("DepthToSpace", [IMAGE], {"blocksize": 2}), "3 channels do not divide"),
    (Case("SpaceToDepth", [IMAGE], {"blocksize": 2}), "a 3×4 image does not divide"),
    (Case("ReverseSequence", [X, ints(1, 3, 1)]), "length is 3, but there are only 2 steps"),
    (Case("Gather", [X, ints(0, 2)]), "index 2 is outside axis 0 of size 2"),
    (Case("Gather", [X, scalar(-4)], {"axis": 1}), "Use indices from -3 to 2"),
    (Case("Gather", [X[:0], ints(3)], {"axis": 1}), "index 3 is outside axis 1"),
    (Case("GatherElements", [X, ints([0, 0, 0, 0])]), "may be larger only on axis 0"),
    (Case("GatherND", [X, ints([1, 3])]), "index 3 is outside axis 1 of size 3"),
    (Case("GatherND", [X, ints([0])], {"batch_dims": 1}), "do not fit data of shape [2, 3]"),
    (Case("ScatterND", [X, ints([0]), floats([1])]), "shape [1, 1], but need [1, 3]"),
    (Case("ScatterElements", [X, ints([5]), floats([1])]), "index 5 is outside axis 0"),
    (Case("ScatterND", [text("a"), ints([0]), text("b")], {"reduction": "mul"}), "not text"),
    (Case("TensorScatter", [IMAGE, IMAGE, ints(1)], opset=24), "do not fit a cache of 3"),
    (Case("Compress", [X, np.ones(3, bool)], {"axis": 0}), "past the last of 2 slices"),
    (Case("OneHot", [ints(0), scalar(0), floats(0, 1)]), "depth must be positive"),
    (Case("Range", [scalar(0), scalar(5), scalar(0)]), "delta is 0"),
    (Case("Range", [scalar(0.0), scalar(np.inf), scalar(1.0)]), "has no finite length"),
    (Case("ReduceSum", [X, ints(2)]), "axis 2 is outside a tensor of rank 2"),
    (Case("ArgMax", [X[:0]]), "has no element to choose"),
    (Case("TopK", [X, ints(4)], outputs=2), "k is 4, but must be from 0 to 3"),
    (Case("MatMul", [X, X]), "cannot multiply shapes [2, 3] and [2, 3]"),
    (Case("Gemm", [X[:1], X.T, counting(2, 2)]), "does not broadcast to [1, 2]"),
    (Case("Det", [X]), "are not square"),
    (Case("Einsum", [X], {"equation": "ij,jk"}), "not an equation for 1 inputs"),
    (Case("Einsum", [X], {"equation": "i->i"}), "does not fit inputs of ranks [2]"),
    (Case("Einsum", [X], {"equation": "ij->k"}), "must be an input's"),
    (Case("Einsum", [X, X], {"equation": "ij,jk"}), "sizes 3 and 2 do not broadcast"),
]

GREEDY = [
    Case("ConstantOfShape", [ints(HUGE, HUGE)]),
    Case("Expand", [X, ints(HUGE, HUGE, 1, 1)]),
    Case("Tile", [X, ints(HUGE, HUGE)]),
    Case("Pad", [X, ints(HUGE, HUGE, 0, 0)]),
    Case("CenterCropPad", [X, ints(HUGE, HUGE)]),
    Case("Range", [scalar(0), scalar(HUGE**2), scalar(1)]),
    Case("OneHot", [ints(0, 1), scalar(HUGE**2), floats(0, 1)]),
]


@pytest.mark.parametrize(("case", "cause"), REFUSALS, ids=[case.op_type for case, _ in REFUSALS])
def test_names_the_cause(case, cause):
    for options in MODES.values():
        with pytest.raises(EngineError, match=re.escape(cause)):
            load(case.model, **options).run(case.feeds)


@pytest.mark.parametrize("case", GREEDY, ids=lambda case: case.op_type)
def test_a_size_taken_from_an_input_obeys_the_memory_limit(case):
    with pytest.raises(EngineError, match="memory limit"):
        load(case.model).run(case.feeds, options=RunOptions(memory_limit=10**8))
