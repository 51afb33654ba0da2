import numpy as np
import pytest
from onnx import TensorProto

from tests.support.arrays import INT64_MAX, counting, floats, ints, normal, scalar, text
from tests.support.oracle import Case
from tests.support.rule_checks import assert_case_holds

EDGES = floats(np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, 1e-30, 30.0, -30.0)
FINITE = EDGES[3:]
SIGNED = ints(7, -7, 7, -7, 0, INT64_MAX, -INT64_MAX), ints(2, 2, -2, -2, 5, 3, 10)
TRUTH = np.array([[True], [False]]), np.array([True, False])

OPERANDS = {
    "scalar": scalar(0.25),
    "empty": normal(0, 3),
    "matrix": normal(3, 4),
    "float16": normal(5, dtype=np.float16),
}
DEFINED_EVERYWHERE = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor
    HardSigmoid IsInf IsNaN LeakyRelu Log Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Sqrt
    Softplus Softsign Tan Tanh ThresholdedRelu"""
DEFINED_WHERE_FINITE = "Gelu HardSwish Mish Shrink"

CASES = {
    f"{name}-{label}": Case(name, [x])
    for names, edges in ((DEFINED_EVERYWHERE, EDGES), (DEFINED_WHERE_FINITE, FINITE))
    for name in names.split()
    for label, x in (OPERANDS | {"edges": edges}).items()
} | {
    f"{name}-{label}": Case(name, operands, opset=opset)
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "Greater")
    for label, opset, operands in (
        ("broadcast", 8, [normal(2, 1, 3), normal(4, 1)]),
        ("scalars", 21, [scalar(1.5), scalar(-2.0)]),
        ("empty", 21, [normal(0, 3), normal(1)]),
        ("edges", 21, [EDGES[:, None], EDGES]),
        ("int64", 21, list(SIGNED)),
        ("float16", 21, [normal(3, dtype=np.float16), normal(3, dtype=np.float16)]),
    )
}
CASES |= {
    "Add-wraps": Case("Add", [ints(200, dtype=np.uint8)] * 2),
    "Div-integer-scalars": Case("Div", [scalar(-7), scalar(2)]),
    "Mod-sign-of-divisor": Case("Mod", list(SIGNED)),
    "Mod-sign-of-dividend": Case("Mod", [x[:5] for x in SIGNED], {"fmod": 1}),
    "Mod-floats": Case("Mod", [normal(2, 3), normal(3)], {"fmod": 1}),
    "Pow-square": Case("Pow", [EDGES, scalar(2.0)], opset=7),
    "Pow-cube": Case("Pow", [EDGES, scalar(3.0)]),
    "Pow-exponent-adds-axes": Case("Pow", [normal(3), floats([2.0])]),
    "Pow-fraction": Case("Pow", [FINITE, scalar(0.5)]),
    "Pow-integer-exponent": Case("Pow", [normal(2, 3), ints(-1, 0, 5)]),
    "Pow-integer-base": Case("Pow", [ints(2, 9, 10), floats(3, 0.5, -1)]),
    "Pow-negative-integers": Case("Pow", [ints(2, 1, -1, -1, -3), ints(-1, -5, -3, -2, 3)]),
    "Sum-three": Case("Sum", [normal(2, 3), normal(3), scalar(1.0)]),
    "Sum-one": Case("Sum", [normal(2, 3)]),
    "Mean-three": Case("Mean", [normal(2, 3), normal(3), normal(2, 1)]),
    "Equal-text": Case("Equal", [text("a", "é", ""), text("é")]),
    "Equal-nan": Case("Equal", [EDGES, EDGES]),
    "LessOrEqual-nan": Case("LessOrEqual", [EDGES[:, None], EDGES]),
    "GreaterOrEqual-nan": Case("GreaterOrEqual", [EDGES[:, None], EDGES]),
    **{name: Case(name, list(TRUTH)) for name in ("And", "Or", "Xor")},
    "Not": Case("Not", [scalar(True)]),
    "Where-broadcast": Case("Where", [TRUTH[0], normal(3), scalar(-np.inf)]),
    "Where-text": Case("Where", [TRUTH[1], text("a", "b"), text("c")]),
    "IsInf-positive": Case("IsInf", [EDGES], {"detect_negative": 0}),
    "IsInf-neither": Case("IsInf", [EDGES], {"detect_negative": 0, "detect_positive": 0}),
    "BitShift": Case("BitShift", [ints(255, 1, dtype=np.uint8)] * 2, {"direction": "RIGHT"}),
    "Relu-large": Case("Relu", [np.tile(EDGES, 200)]),
    "Relu-int8": Case("Relu", [ints(-3, 4, dtype=np.int8)]),
    "Clip-attributes": Case("Clip", [EDGES], {"min": -1.0, "max": 2.0}, opset=10),
    "Clip-attribute-defaults": Case("Clip", [EDGES], opset=10),
    "Clip-inputs": Case("Clip", [EDGES, scalar(-1.0), scalar(2.0)], opset=11),
    "Clip-only-max": Case("Clip", [FINITE, None, scalar(1.0)]),
    "Clip-crossed": Case("Clip", [FINITE, scalar(2.0), scalar(1.0)]),
    "Clip-integers": Case("Clip", [SIGNED[0], scalar(-1), scalar(INT64_MAX - 1)]),
    "LeakyRelu-steep": Case("LeakyRelu", [EDGES], {"alpha": 3.0}),
    "LeakyRelu-flat": Case("LeakyRelu", [EDGES], {"alpha": 0.0}),
    "PRelu-per-channel": Case("PRelu", [normal(2, 3, 4, 4), normal(3, 1, 1)], opset=7),
    "PRelu-edges": Case("PRelu", [EDGES, floats(0.25)]),
    "Celu": Case("Celu", [FINITE], {"alpha": 2.0}),
    "Gelu-tanh": Case("Gelu", [FINITE], {"approximate": "tanh"}),
    "Gelu-many-blocks": Case("Gelu", [normal(3, 150, 150)]),
    "Erf-many-blocks": Case("Erf", [normal(3, 150, 150)]),
    **{f"Dropout-{v}": Case("Dropout", [normal(2, 3)], opset=v) for v in (7, 10, 12)},
    "Dropout-mask": Case("Dropout", [normal(2, 3), scalar(0.9), scalar(False)], outputs=2),
    "Cast-truncates": Case("Cast", [FINITE], {"to": TensorProto.INT32}, opset=7),
    "Cast-wraps": Case("Cast", [ints(200, -200, 2**40 + 1)], {"to": TensorProto.INT8}),
    "Cast-to-bool": Case("Cast", [EDGES], {"to": TensorProto.BOOL}),
    "Cast-overflows": Case("Cast", [floats(1e9, -1e9, 1e-9)], {"to": TensorProto.FLOAT16}),
    "Cast-floats-to-text": Case("Cast", [EDGES / 3], {"to": TensorProto.STRING}),
    "Cast-integers-to-text": Case("Cast", [SIGNED[0]], {"to": TensorProto.STRING}),
    "Cast-bools-to-text": Case("Cast", [TRUTH[0]], {"to": TensorProto.STRING}),
    "Cast-text-to-floats": Case("Cast", [text("1e-5", "-INF", "nan", " 3")], {"to": 1}),
    "Cast-text-to-integers": Case("Cast", [text("-9007199254740993", "100.5")], {"to": 7}),
    "CastLike": Case("CastLike", [counting(2, 3), ints()]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_agrees_with_onnxruntime(case):
    assert_case_holds(case)
