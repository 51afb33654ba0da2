"""Sizes that a graph computes from its inputs' shapes are followed exactly."""

import itertools

import numpy as np
import pytest

from tenserve_engine import load
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.errors import OperatorError
from tenserve_engine.formats import read_model
from tenserve_engine.ir import dims
from tenserve_engine.ops import BUILT_IN
from tests.support.arrays import INT64_MAX, ints
from tests.support.oracle import parse
from tests.support.rule_checks import assert_predicted, trace
from tests.support.zoo import ZOO_MODELS, model_folder, read_cases

# In each program `x` is float[A, B, 6] and `y` is float[C]; a, b and c hold their sizes.
PRELUDE = "s = Shape(x)  a, b, six = Split<num_outputs = 3>(s)  c = Shape(y)"
CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "minus_one": ints(-1),
    "end": ints(INT64_MAX),
    "start": ints(-INT64_MAX),
}

# Each with the shape of z that it should give, where there is a simplest one.
PROGRAMS = [
    ("t = Concat<axis = 0>(a, minus_one)  z = Reshape(x, t)", "(A, 6*B)"),
    ("n = Mul(a, b)  t = Concat<axis = 0>(n, six)  z = Reshape(x, t)", "(A*B, 6)"),
    ("t = Concat<axis = 0>(zero, zero, minus_one, two)  z = Reshape(x, t)", "(A, B, 3, 2)"),
    ("t = Concat<axis = 0>(c, b, six)  z = Reshape(x, t)", None),
    ("n = Sub(c, two)  t = Concat<axis = 0>(a, n, six)  z = Reshape(x, t)", None),
    ("n = ReduceProd(s)  z = Reshape(x, n)", "(6*A*B,)"),
    ("n = Size(x)  t = Unsqueeze(n, zero)  z = ConstantOfShape(t)", "(6*A*B,)"),
    ("t = Slice(s, minus_one, start, zero, minus_one)  z = ConstantOfShape(t)", "(6, B, A)"),
    ("n = Gather(s, one)  m = Cast<to = 6>(n)  t = Cast<to = 7>(m)  z = Tile(y, t)", "(B*C,)"),
    ("t = Concat<axis = 0>(a, b)  z = Pad(y, t)", "(C + A + B,)"),
    (
        """t = Concat<axis = 0>(a, minus_one)  free = Equal(t, minus_one)
        u = Where(free, one, t)  z = Expand(y, u)""",
        "(A, C)",
    ),
    (
        """n = Add(a, c)  first = Squeeze(a)  last = Squeeze(n)  step = Squeeze(one)
        z = Range(first, last, step)""",
        "(C,)",
    ),
    ("i = Squeeze(a)  j = Squeeze(b)  k = Squeeze(minus_one)  z = Range(i, j, k)", None),
    ("i = Squeeze(a)  j = Squeeze(b)  k = Squeeze(c)  z = Range(i, j, k)", None),
    ("z = Slice(x, zero, b, one)", "(A, B, 6)"),
    ("z = Slice(x, minus_one, end, one)", "(A, min(1, B), 6)"),
    ("z = Slice(x, minus_one, start, one, minus_one)", "(A, B, 6)"),
    *(
        (f"n = Neg(c)  d = Sub(a, c)  z = Slice(x, {start}, {end}, one, {step})", None)
        for start in ("zero", "two", "minus_one", "c", "n", "d")
        for end in ("end", "minus_one", "a", "n")
        for step in ("one", "two", "minus_one")
    ),
    *(
        (f"d = Sub(a, b)  z = {operation}", None)
        for operation in (
            *(f"{name}(d, c)" for name in ("Div", "Mod", "Mod<fmod = 1>", "Min", "Max")),
            *(f"{name}(d, c)" for name in ("Equal", "Less", "LessOrEqual", "GreaterOrEqual")),
            *(f"{name}(s)" for name in ("ReduceSum", "ReduceMax<keepdims = 0>", "ReduceMin")),
            "Div(a, two)",
            "Abs(d)",
            "Clip(s, one, c)",
            "Cast<to = 9>(d)",
            "Expand(d, two)",
        )
    ),
    *(
        (f"p = Greater(a, b)  q = Equal(c, one)  r = {name}(p, q)  z = Not(r)", None)
        for name in ("And", "Or", "Xor")
    ),
]


@pytest.mark.parametrize(("program", "simplest"), PROGRAMS)
def test_is_exact_at_every_size(program, simplest):
    text = f"g (float[A, B, 6] x, float[C] y) => (z) {{ {PRELUDE}  {program} }}"
    graph = read_model(parse(text, 18, **CONSTANTS), None).graph
    infer_shapes(graph, BUILT_IN)
    (x, y), (z,) = graph.inputs, graph.outputs
    assert dims.is_determined(*z.shape)
    assert z.dtype.kind == "f" or "Range" in program or z.elements is not None
    assert simplest in (None, str(z.shape))
    symbols = [dims.as_symbol(size) for size in (*x.shape[:2], *y.shape)]
    ran = 0
    for a, b, c in itertools.product((1, 3), (0, 1, 2, 5), (0, 1, 3, 7)):
        try:
            frame = trace(graph, [np.zeros((a, b, 6), np.float32), np.zeros(c, np.float32)])
        except OperatorError:
            continue
        assert_predicted(graph, frame, dict(zip(symbols, (a, b, c), strict=True)), str((a, b, c)))
        ran += 1
    assert ran


@pytest.mark.parametrize(("size", "end"), [("N", 15 * 10**8), (3 * 10**9, 10**9)])
def test_a_slice_of_a_very_long_axis_ends_where_it_says(size, end):
    text = f"g (uint8[{size}] x) => (y) {{ z = Slice(x, start, end)  y = Shape(z) }}"
    model = load(parse(text, start=ints(0), end=ints(end)))
    assert model.run({"x": np.broadcast_to(np.uint8(0), 3 * 10**9)})["y"].tolist() == [end]


# The others hold control flow, sequences or sizes that depend on data.
FULLY_DETERMINED = ("minilm", "vit", "distilgpt2", "smollm2", "whisper", "magika", "ppocr")


@pytest.mark.parametrize("name", [n for n in ZOO_MODELS if n.startswith(FULLY_DETERMINED)])
def test_every_shape_in_a_real_model_follows_from_its_inputs(name):
    folder = model_folder(name)
    graph = read_model(folder / "model.onnx", None).graph
    free_input_dimensions(graph)
    infer_shapes(graph, BUILT_IN)
    for value in graph.values():
        assert not value.name or dims.is_determined(*value.shape), value
    inputs = [read_cases(folder)["inputs"][value.name] for value in graph.inputs]
    sizes = {
        dims.as_symbol(dim): size
        for value, array in zip(graph.inputs, inputs, strict=True)
        for dim, size in zip(value.shape, array.shape, strict=True)
    }
    assert_predicted(graph, trace(graph, inputs), sizes, name)
