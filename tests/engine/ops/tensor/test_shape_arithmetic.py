"""Sizes that a graph computes from its inputs' shapes are followed exactly."""

import itertools

import numpy as np
import pytest

from tenserve_engine import load
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.errors import OperatorError
from tenserve_engine.formats import read_model
from tenserve_engine.ir import dims
from tenserve_engine.ir.assumptions import Assumptions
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


# Each takes some size to be neither 0 nor huge, if it may.
ASSUMING = [
    "t = Concat<axis = 0>(one, a, minus_one)  z = Reshape(x, t)",
    "t = Concat<axis = 0>(b, a, minus_one)  z = Reshape(x, t)",
    "n = Mul(a, b)  t = Concat<axis = 0>(n, minus_one)  z = Reshape(x, t)",
    "t = Concat<axis = 0>(zero, minus_one)  z = Reshape(x, t)",
    "t = Concat<axis = 0>(c, a, six)  u = ConstantOfShape(t)  z = Concat<axis = 0>(u, x)",
]


@pytest.mark.parametrize("may_assume", [True, False])
@pytest.mark.parametrize("program", ASSUMING)
def test_is_exact_wherever_its_assumptions_hold(program, may_assume):
    text = f"g (float[A, B, 6] x, float[C] y) => (z) {{ {PRELUDE}  {program} }}"
    graph = read_model(parse(text, 18, **CONSTANTS), None).graph
    assumptions = Assumptions(graph.inputs if may_assume else ())
    with assumptions.recording():
        infer_shapes(graph, BUILT_IN)
    symbols = [dims.as_symbol(size) for x in graph.inputs for size in x.shape[:2]]
    verdicts = set()
    for sizes in itertools.product((0, 1, 2), repeat=3):
        shapes = [(*sizes[:2], 6), sizes[2:]]
        try:
            frame = trace(graph, [np.zeros(shape, np.float32) for shape in shapes])
        except OperatorError:
            continue
        verdicts.add(holds := assumptions.hold(shapes))
        if holds:
            assert_predicted(graph, frame, dict(zip(symbols, sizes, strict=True)), str(sizes))
    assert verdicts == ({True, False} if may_assume else {True})


def test_a_size_that_data_decides_is_not_assumed_to_be_ordinary():
    text = """g (float[n, 4] x, bool[n] keep) => (y) {
        boxes = Compress<axis = 0>(x, keep)  count = Shape<end = 1>(boxes)
        target = Concat<axis = 0>(one, count, minus_one)  z = Reshape(boxes, target)  y = Shape(z)
    }"""
    model = load(parse(text, **CONSTANTS))
    for keep, shape in ([True, False], [1, 1, 4]), ([False, False], [1, 4, 0]):
        feeds = {"x": np.ones((2, 4), np.float32), "keep": np.array(keep)}
        assert model.run(feeds)["y"].tolist() == shape


@pytest.mark.parametrize("end", [10**9, 2**31, 2**40])
def test_a_far_bound_still_cuts_a_longer_axis(end):
    text = "g (uint8[n] x) => (y) { z = Slice(x, start, end)  y = Shape(z) }"
    model = load(parse(text, start=ints(0), end=ints(end)))
    for size in (5, end + 1):
        assert model.run({"x": np.broadcast_to(np.uint8(0), size)})["y"] == min(size, end)


def test_a_request_that_breaks_an_assumption_is_not_batched():
    text = """g (float[n, s, 6] x) => (y) {
        sizes = Shape<end = 2>(x)  n, s = Split<num_outputs = 2>(sizes)
        target = Concat<axis = 0>(n, one, s, minus_one)  y = Reshape(x, target)
    }"""
    batching = load(parse(text, 18, **CONSTANTS)).batching
    assert batching.safe and batching.admits({"x": np.ones((2, 3, 6), np.float32)})
    assert not batching.admits({"x": np.ones((2, 0, 6), np.float32)})
