"""Running any part of a model, and the checks of what a caller gives."""

import numpy as np
import pytest

from tenserve_engine import InputError, load
from tests.support.arrays import normal, unaligned
from tests.support.oracle import assert_same, in_every_mode, parse

W, B = normal(4, 3), normal(3)
X, Z = normal(2, 4), normal(2, 3)
TWO_TOWERS = parse(
    """g (float[n, 4] features, float[n, 3] context) => (float[n, 3] score, float[n, 3] gate) {
        [project] product = MatMul(features, w)
        biased = Add(product, b)
        hidden = Relu(biased)
        gate = Neg(context)
        scale = Neg(b)
        mixed = Mul(hidden, gate)
        score = Mul(mixed, scale)
    }""",
    w=W,
    b=B,
)
BOTH = {"features": X, "context": Z}
HIDDEN = np.maximum(X @ W + B, 0)
SCORE = HIDDEN * Z * B
BRANCHING = parse(
    """g (bool flag, float[3] x) => (y) {
        y = If(flag) <
            then_branch = a () => (inner) { inner = Add(x, b) },
            else_branch = b () => (other) { other = Neg(x) }
        >
    }""",
    b=B,
)

RUNS = {
    "ordinary": (BOTH, None, {"score": SCORE, "gate": -Z}),
    "in-the-order-asked": (BOTH, ["gate", "score"], {"gate": -Z, "score": SCORE}),
    "repeated": (BOTH, ["gate", "score", "gate"], {"gate": -Z, "score": SCORE}),
    "fused-away": (BOTH, ["product", "score"], {"product": X @ W, "score": SCORE}),
    "only-needed-inputs": ({"features": X}, ["hidden"], {"hidden": HIDDEN}),
    "constant-and-folded": ({}, ["w", "scale"], {"w": W, "scale": -B}),
    "an-input": ({"context": Z}, ["context"], {"context": Z}),
    "intermediate-given": ({"hidden": Z, "context": Z}, ["score"], {"score": Z * Z * B}),
    "intermediate-wins": (BOTH | {"hidden": Z}, ["score"], {"score": Z * Z * B}),
    "constant-replaced": ({"features": X, "w": -W}, ["product"], {"product": X @ -W}),
}


@in_every_mode
@pytest.mark.parametrize(("inputs", "outputs", "expected"), RUNS.values(), ids=RUNS)
def test_runs_what_is_asked(mode, inputs, outputs, expected):
    model = load(TWO_TOWERS, **mode)
    result = model.run(inputs, outputs=outputs)
    assert list(result) == list(expected)
    assert_same(result, expected)
    assert_same(model.run(BOTH), {"score": SCORE, "gate": -Z})


def test_nodes_that_are_not_needed_do_not_run():
    model = load(parse("g (float[n] x, int64 i) => (a, b) { a = Neg(x) b = Gather(x, i) }"))
    inputs = {"x": B, "i": np.int64(99)}
    assert_same(model.run(inputs, outputs=["a"]), {"a": -B})
    with pytest.raises(InputError, match="99"):
        model.run(inputs)


REFUSALS = {
    "missing": ({"features": X}, None, r"input 'context' is missing; it must be float32\[n, 3\]"),
    "all-missing": ({}, None, "inputs 'features', 'context' are missing"),
    "misspelt-input": ({"Feature": X}, None, r"unknown input 'Feature' \(did you mean 'features'"),
    "strange-input": ({"q": X}, None, "'q'; the model's inputs are 'features', 'context'"),
    "misspelt-output": (BOTH, ["hiden"], r"unknown output 'hiden' \(did you mean 'hidden'"),
    "operator-name": (BOTH, ["project"], "that is an operator, which produces 'product'"),
    "bare-name": (BOTH, "score", r"such as \['score'\]"),
    "number-for-name": (BOTH, [0], "output names must be strings"),
    "bare-array": (X, None, "inputs must be a dict"),
    "list": (BOTH | {"context": Z.tolist()}, None, "'context' must be a numpy array"),
    "dtype": (BOTH | {"context": Z.astype(float)}, None, "must be float32, but got float64"),
    "rank": (BOTH | {"context": Z[0]}, None, r"must have rank 2, shape \[n, 3\], but got rank 1"),
    "size": (BOTH | {"context": X}, None, "must have size 3 on axis 1"),
    "intermediate-size": (BOTH | {"hidden": X}, None, "'hidden' must have size 3 on axis 1"),
    "intermediate-dtype": (BOTH | {"hidden": Z.astype(int)}, None, "'hidden' must be float32"),
}


@pytest.mark.parametrize(("inputs", "outputs", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_the_cause(inputs, outputs, message):
    with pytest.raises(InputError, match=message):
        load(TWO_TOWERS).run(inputs, outputs=outputs)


def test_subgraphs_keep_their_values_and_constants():
    model, inputs = load(BRANCHING), {"flag": np.True_, "x": B}
    with pytest.raises(InputError, match="exists only inside the If node that produces 'y'"):
        model.run(inputs, outputs=["inner"])
    with pytest.raises(InputError, match="'b' cannot be replaced"):
        model.run(inputs | {"b": -B})


@pytest.mark.parametrize(
    "given",
    [Z.astype(">f4"), np.asfortranarray(Z), unaligned(Z)],
    ids=["big-endian", "column-major", "unaligned"],
)
def test_any_memory_layout_is_taken(given):
    result = load(TWO_TOWERS).run({"context": given}, outputs=["gate"])
    assert_same(result, {"gate": -Z})


def test_an_optional_input_may_be_left_out():
    model = load(parse("g (optional(float[3]) x) => (y) { y = OptionalHasElement(x) }", opset=18))
    assert [bool(model.run(inputs)["y"]) for inputs in ({}, {"x": None}, {"x": B})] == [0, 0, 1]


def vectorizer(value_type):
    node = 'ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x)'
    text = f"g (map(string, {value_type}) x) => (y) {{ y = {node} }}"
    return load(parse(text, domains={"ai.onnx.ml": 1}))


@pytest.mark.parametrize(("value_type", "dtype"), [("float", "f"), ("double", "d"), ("int64", "q")])
def test_a_maps_numbers_take_its_type(value_type, dtype):
    result = vectorizer(value_type).run({"x": {"a": 2, "b": np.float16(3)}})
    assert_same(result, {"y": np.array([[2, 3]], dtype)})


@pytest.mark.parametrize(
    ("value_type", "item"),
    [("float", "1"), ("float", 1e300), ("int64", 0.5), ("int64", 2**70), ("int64", np.nan)],
)
def test_a_maps_values_must_fit(value_type, item):
    with pytest.raises(InputError, match=r"input 'x' must have .* values, but holds"):
        vectorizer(value_type).run({"x": {"a": item}})


def test_rten_inputs_take_wider_integers_that_fit(tmp_path):
    load(parse("g (int64[n] x) => (int64[n] y) { y = Neg(x) }")).save(tmp_path / "m.rten")
    model = load(tmp_path / "m.rten")
    assert model.inputs[0].also_accepts == (np.int64, np.bool_)
    assert_same(model.run({"x": np.array([5])}), {"y": np.int32([-5])})
    with pytest.raises(InputError, match="cannot hold 4294967296"):
        model.run({"x": np.array([2**32])})


@in_every_mode
@pytest.mark.parametrize(
    ("first", "reached"),
    [
        ([], []),
        (["features"], ["hidden"]),
        (["context"], ["gate"]),
        (["features", "context"], ["score", "gate"]),
    ],
)
def test_a_partial_run_can_be_finished(mode, first, reached):
    model = load(TWO_TOWERS, **mode)
    partial = model.partial_run({name: BOTH[name] for name in first})
    assert list(partial) == reached
    rest = {name: BOTH[name] for name in BOTH.keys() - first}
    assert_same(model.run(partial | rest), {"score": SCORE, "gate": -Z})


def test_a_partial_run_passes_on_an_input_that_is_still_needed():
    assert_same(load(BRANCHING).partial_run({"x": B}), {"x": B})
