"""Each rule fires where it should, declines where it must, and keeps the numbers either way."""

import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.oracle import assert_agrees_with_onnxruntime, parse
from tests.support.planning import planned_nodes, planned_operators

CONSTANTS = {
    **{name: np.float32(value) for name, value in {"zero": 0, "half": 0.5, "one": 1}.items()},
    **{name: np.float32(value) for name, value in {"two": 2, "three": 3, "eps": 1e-5}.items()},
    "root2": np.float32(2**0.5),
    "slope": np.float32((2 / np.pi) ** 0.5),
    "cubic": np.float32(0.044715),
    "lowest": np.finfo(np.float32).min,
    "step": np.float32(0.05),
    "level": np.uint8(100),
    "w": normal(8, 8),
    "b": normal(8),
    "g": normal(8),
    "positive": np.abs(normal(4)) + 0.1,
    "c": normal(4),
    "kernel": normal(4, 4, 3, 3),
    "per_channel": normal(4, 1, 1),
    "pair": normal(2),
    "groups": np.array([0, 2, -1]),
    "joined": np.array([1, 2, -1]),
    "first": np.array([0]),
    "second": np.array([1]),
    "third": np.array([2]),
    "rest": np.array([-1]),
    "rows": np.array([-1, 8]),
    "margins": np.array([0, 0, 1, 0, 0, 0, 2, 1]),
    "nothing": np.zeros(8, np.int64),
    "wider": np.array([1, 0, 0, 0, 0, 0, 0, 0]),
}

CENTRE = "mean = ReduceMean<axes = [{0}]>(x); d = Sub(x, mean)"
DEVIATION = "v = ReduceMean<axes = [{0}]>(square); shifted = Add(v, eps); s = Sqrt(shifted)"
SCORES = "k = Transpose<perm = [0, 1, 3, 2]>(x); raw = MatMul(x, k)"
ATTEND = "p = Softmax(scores); y = MatMul(p, x)"
ERF = "u = Div(x, root2); e = Erf(u); gate = Add(e, one)"

# The input x is [n, 4, m, 8]. Each row: a graph, and the operators that should be left of it.
CASES = {
    "layer-norm": (
        f"{CENTRE.format(-1)}; square = Pow(d, two); {DEVIATION.format(3)}; r = Div(d, s);"
        "scaled = Mul(g, r); y = Add(scaled, b)",
        ["Normalize"],
    ),
    "layer-norm-over-channels": (
        f"{CENTRE.format(1)}; square = Mul(d, d); {DEVIATION.format(1)}; y = Div(d, s)",
        ["Normalize"],
    ),
    "layer-norm-of-keras": (
        f"{CENTRE.format(-1)}; square = Mul(d, d); {DEVIATION.format(-1)}; i = Reciprocal(s);"
        "f = Mul(i, g); a = Mul(x, f); m = Mul(mean, f); t = Sub(b, m); y = Add(a, t)",
        ["Normalize"],
    ),
    "mean-over-another-axis": (
        f"{CENTRE.format(1)}; square = Pow(d, two); {DEVIATION.format(3)}; y = Div(d, s)",
        ["ReduceMean", "Formula", "Normalize"],
    ),
    "rms-norm": (
        f"square = Pow(x, two); {DEVIATION.format(-1)}; i = Div(one, s); y = Mul(i, x)",
        ["Normalize"],
    ),
    "deviation-read-twice": (
        f"square = Pow(x, two); {DEVIATION.format(-1)}; r = Div(x, s); y = Add(r, s)",
        ["Formula", "ReduceMean", "Formula", "Formula"],
    ),
    "group-norm": (
        "r = Reshape(x, groups); n = InstanceNormalization(r, pair, pair); size = Shape(x);"
        "back = Reshape(n, size); scaled = Mul(back, per_channel); y = Add(scaled, per_channel)",
        ["GroupNormalization"],
    ),
    "groups-that-cross-rows": (
        "r = Reshape(x, joined); n = InstanceNormalization(r, pair, pair); size = Shape(x);"
        "y = Reshape(n, size)",
        ["InstanceNormalization"],
    ),
    "gelu-after-a-product": (
        "h = MatMul(x, w); u = Div(h, root2); e = Erf(u); gate = Add(e, one);"
        "a = Mul(h, half); y = Mul(gate, a)",
        ["Linear"],
    ),
    "nearly-gelu": (f"{ERF}; a = Mul(x, gate); y = Mul(a, three)", ["Formula"]),
    "gelu-by-tanh": (
        "cube = Pow(x, three); t = Mul(cube, cubic); s = Add(x, t); u = Mul(s, slope); e = Tanh(u);"
        "gate = Add(e, one); a = Mul(half, gate); y = Mul(x, a)",
        ["Formula"],
    ),
    "attention-with-two-masks": (
        f"{SCORES}; scaled = Div(raw, two); seen = Greater(mask, zero);"
        f"hidden = Where(seen, scaled, lowest); scores = Add(mask, hidden); {ATTEND}",
        ["Greater", "Where", "Formula", "Attention"],
    ),
    "mask-that-does-not-absorb": (
        f"{SCORES}; seen = Greater(mask, zero); scores = Where(seen, raw, three); {ATTEND}",
        ["MatMul", "Greater", "Where", "Softmax", "MatMul"],
    ),
    "softmax-over-queries": (
        f"{SCORES}; p = Softmax<axis = 2>(raw); y = MatMul(p, x)",
        ["MatMul", "Softmax", "MatMul"],
    ),
    "convolution-block": (
        "padded = Pad(x, margins);"
        "h = Conv<pads = [0, 1, 0, 0], kernel_shape = [3, 3]>(padded, kernel);"
        "n = BatchNormalization(h, c, c, c, positive); t = Sub(n, per_channel); y = Relu(t)",
        ["Conv"],
    ),
    "padding-before-a-valid-convolution": (
        'padded = Pad(x, margins); y = Conv<auto_pad = "VALID">(padded, kernel)',
        ["Conv"],
    ),
    "padding-by-nothing": ("padded = Pad(x, nothing); y = Sin(padded)", ["Sin"]),
    "padding-of-the-batch": ("padded = Pad(x, wider); y = Conv(padded, kernel)", ["Pad", "Conv"]),
    "bias-along-the-width": (
        "h = Conv<pads = [1, 1, 1, 1]>(x, kernel); y = Add(h, b)",
        ["Conv", "Formula"],
    ),
    "bias-after-the-activation": (
        "h = MatMul(x, w); r = Relu(h); y = Add(r, b)",
        ["Linear", "Formula"],
    ),
    "product-read-twice": ("h = MatMul(x, w); t = Add(h, b); y = Mul(t, h)", ["Linear", "Formula"]),
    "gemm-between-reshapes": (
        "flat = Reshape(x, rows); h = Gemm<transB = 1, beta = 2.0>(flat, w, b); size = Shape(x);"
        "back = Reshape(h, size); y = Add(back, x)",
        ["Linear"],
    ),
    "requantization": (
        "q = QuantizeLinear(x, step, level); y = DequantizeLinear(q, step, level)",
        ["Formula"],
    ),
    "requantization-to-another-grid": (
        "q = QuantizeLinear(x, step, level); y = DequantizeLinear(q, half, level)",
        ["QuantizeLinear", "DequantizeLinear"],
    ),
    "constants-and-twins": (
        "t = Transpose(w); n = Neg(t); a = MatMul(x, n); same = Identity(x); a2 = MatMul(same, n);"
        "y = Mul(a, a2)",
        ["Linear"],
    ),
    "shape-arithmetic": (
        "r = Relu(x); size = Shape(r); n = Gather(size, first); m = Gather(size, third);"
        "both = Mul(n, m); target = Concat<axis = 0>(both, rest); y = Reshape(r, target)",
        ["Formula"],
    ),
    "branch-on-a-known-size": (
        "size = Shape(x); n = Gather(size, second); many = Greater(n, third);"
        "y = If(many) <then_branch = a () => (float[] t) { t = MatMul(x, w) },"
        "else_branch = z () => (float[] e) { e = Cos(x) }>",
        ["Linear"],
    ),
    "reversal-is-no-identity": (
        "end = Constant<value_ints = [-99]>(); y = Slice(x, rest, end, second, rest)",
        ["Slice"],
    ),
}


def build(text):
    nodes = text.replace(";", "\n")
    header = "g (float[n, 4, m, 8] x, float[m, m] mask) => (float[] y)"
    return parse(f"{header} {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(("text", "left"), CASES.values(), ids=CASES)
def test_rule(text, left):
    model = build(text)
    assert planned_operators(model) == left
    for n, m in (2, 5), (1, 3):
        feeds = {"x": normal(n, 4, m, 8), "mask": normal(m, m)}
        assert_agrees_with_onnxruntime(model, feeds, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"{ERF}; a = Mul(x, gate); y = Mul(a, half)", "Gelu"),
        (CASES["gelu-by-tanh"][0], "Gelu"),
        (
            "a = Mul(cubic, x); a2 = Mul(x, a); t = Mul(x, a2); s = Add(x, t); u = Mul(slope, s);"
            "e = Tanh(u); gate = Add(one, e); h = Mul(half, gate); y = Mul(x, h)",
            "Gelu",
        ),
        ("u = Mul(x, two); s = Sigmoid(u); y = Mul(s, x)", "Swish"),
        ("s = HardSigmoid<alpha = 0.16666667>(x); y = Mul(x, s)", "HardSwish"),
    ],
)
def test_a_spelled_activation_becomes_one_operation(text, name):
    model = build(text)
    (node,) = planned_nodes(model)
    assert [operation.name for operation in node.attributes["formula"].operations] == [name]
    assert_agrees_with_onnxruntime(model, {"x": normal(2, 4, 3, 8) * 3, "mask": normal(3, 3)})


SPELLED_ATTENTION = """
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    scores = MatMul(q, turned)
    p = Softmax(scores)
    y = MatMul(p, values)
"""


@pytest.mark.parametrize("attention", [SPELLED_ATTENTION, "y = Attention(q, keys, values)"])
def test_grouped_keys_are_not_copied(attention):
    model = parse(
        f"""g (float[1, 6, 5, 8] q, float[1, 2, 7, 8] k, float[1, 2, 7, 8] v) => (float[] y) {{
            k1 = Unsqueeze(k, axis)
            k2 = Expand(k1, copies)
            keys = Reshape(k2, merged)
            v1 = Unsqueeze(v, axis)
            v2 = Expand(v1, copies)
            values = Reshape(v2, merged)
            {attention}
        }}""",
        opset=23,
        axis=[2],
        copies=[1, 2, 3, 7, 8],
        merged=[1, 6, 7, 8],
    )
    assert planned_operators(model) == ["Attention"]
    feeds = {"q": normal(1, 6, 5, 8), "k": normal(1, 2, 7, 8), "v": normal(1, 2, 7, 8)}
    assert_agrees_with_onnxruntime(model, feeds)


def test_float16_is_rounded_only_where_it_leaves_the_arithmetic():
    model = parse(
        """g (float16[n, 8] x) => (float16[n, 8] y) {
            h = MatMul(x, w)
            r = Relu(h)
            y = MatMul(r, w)
        }""",
        w=normal(8, 8, dtype=np.float16),
    )
    assert planned_operators(model) == ["Cast", "Linear", "Linear", "Narrow"]
    assert_agrees_with_onnxruntime(
        model, {"x": normal(3, 8, dtype=np.float16)}, rtol=2e-3, atol=2e-2
    )
