"""The fast paths for small models and repeated calls change no answer and hide no error."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest

from tenserve_engine import InputError, RunCancelled, RunOptions, load
from tenserve_engine.device.workspace import Workspace
from tenserve_engine.ops.ml.scores import TRANSFORMS
from tenserve_engine.ops.nn.softmax import softmax_rows
from tests.support.arrays import normal
from tests.support.oracle import assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.planning import planned_operators
from tests.support.zoo import model_folder, read_cases

LIMITS = RunOptions(timeout=600, memory_limit=2**30)
STEPS = parse(
    """g (float[n, 8] x, int64 trips) => (float[] y, float[] all) {
        y, all = Loop(trips, "", x) <body = b (int64 i, bool go, float[n, 8] a)
                                          => (bool more, float[] z, float[] kept) {
            more = Identity(go)
            h = MatMul(a, w)
            z = Softmax(h)
            kept = Neg(z)
        }>
    }""",
    w=normal(8, 8),
)


def native_calls(model, feeds, options=None):
    """The tapes played and the kernels launched one by one, in a run that has come before."""
    for _ in range(3):
        model.run(feeds, options=options)
    with (
        patch.object(Workspace, "replay", autospec=True, side_effect=Workspace.replay) as played,
        patch.object(Workspace, "launch", autospec=True, side_effect=Workspace.launch) as launched,
    ):
        model.run(feeds, options=options)
    return played.call_count, launched.call_count


@pytest.mark.parametrize("options", [None, LIMITS], ids=["plain", "limited"])
@pytest.mark.parametrize("name", ["silero-vad", "sklearn-gbt"])
def test_a_small_model_is_one_native_call(name, options):
    folder = model_folder(name)
    model = load(folder / "model.onnx")
    assert native_calls(model, read_cases(folder)["inputs"], options) == (1, 0)


@pytest.mark.parametrize("options", [None, LIMITS], ids=["plain", "limited"])
def test_a_loops_body_replays_its_tape(options):
    model = load(STEPS, kernels=True)
    assert native_calls(model, {"x": normal(3, 8), "trips": np.array(7)}, options) == (7, 0)
    feeds = {"x": normal(3, 8), "trips": np.array(4)}
    assert_same(model.run(feeds, options=options), run_onnxruntime(STEPS, feeds))


def test_a_call_that_has_come_before_is_not_checked_again():
    model, feeds = load(STEPS), {"x": normal(3, 8), "trips": np.array(1)}
    model.run(feeds, options=LIMITS)
    with (
        patch("tenserve_engine.runner.admit", side_effect=AssertionError),
        patch("tenserve_engine.runtime.footprint.Footprint.needs", side_effect=AssertionError),
    ):
        model.run(feeds | {"x": normal(3, 8)}, options=LIMITS)


@in_every_mode
def test_errors_are_the_same_on_the_first_run_and_on_later_ones(mode):
    text = """g (float[n] x, int64 at, bool flag) => (y) {
        doubled = Add(x, x)
        y = If(flag) <
            then_branch = a () => (picked) { [pick] picked = Gather(doubled, at) },
            else_branch = b () => (total) { total = ReduceSum<keepdims = 0>(doubled) }
        >
    }"""
    model, x, messages = load(parse(text), **mode), normal(3), set()
    for _ in range(4):
        with pytest.raises(InputError, match=r"'pick' \(Gather\): index 5") as error:
            model.run({"x": x, "at": np.array(5), "flag": np.True_})
        messages.add(str(error.value))
        with pytest.raises(RunCancelled):
            options = RunOptions(cancelled=lambda: True)
            model.run({"x": x, "at": np.array(0), "flag": np.True_}, options=options)
        total = model.run({"x": x, "at": np.array(5), "flag": np.False_})["y"]
        assert type(total) is np.ndarray
        assert_same(total, 2 * x.sum())
    assert len(messages) == 1


@pytest.mark.parametrize("columns", [1, 3, 10, 200])
@pytest.mark.parametrize("softmax", [softmax_rows, TRANSFORMS["SOFTMAX"]], ids=["nn", "ml"])
def test_a_lone_rows_softmax_has_the_bits_that_it_has_in_a_batch(softmax, columns):
    rows = normal(200, columns) * 20
    rows[1, 0], rows[2, -1], rows[3] = np.nan, np.inf, -np.inf
    with np.errstate(all="ignore"):
        alone = np.concatenate([softmax(row[None]) for row in rows])
        np.testing.assert_array_equal(alone, softmax(rows), strict=True)


def test_a_small_model_with_no_subgraph_explains_a_failure_on_a_later_run():
    model, x = load(parse("g (float[n] x, int64 at) => (y) { y = Gather(x, at) }")), normal(3)
    for _ in range(4):
        result = model.run({"x": x, "at": np.array(2)})["y"]
        assert_same(result, x[2])
        assert not np.shares_memory(result, x)
        with pytest.raises(InputError, match=r"Gather node .* index 5"):
            model.run({"x": x, "at": np.array(5)})


def labelling(labels=(7, 3, 5), search="axis = 1"):
    text = f"""g (float[n, 3] x) => (int64[n] y) {{
        best = ArgMax<{search}>(x)
        chosen = ai.onnx.ml.ArrayFeatureExtractor(labels, best)
        flat = Reshape(chosen, any)
        y = Cast<to = 7>(flat)
    }}"""
    return parse(text, domains={"ai.onnx.ml": 1}, labels=np.int32(labels), any=[-1])


def regression(norm="L1", transform="SOFTMAX"):
    text = f"""g (float[n, 3] x) => (int64[n] label, float[n, 2] y) {{
        label, scores = ai.onnx.ml.LinearClassifier<
            classlabels_ints = [4, 9], coefficients = [1.0, 2.0, 3.0, -1.0, 0.5, 2.0],
            intercepts = [0.5, 1.0], post_transform = "{transform}">(x)
        y = ai.onnx.ml.Normalizer<norm = "{norm}">(scores)
    }}"""
    return parse(text, domains={"ai.onnx.ml": 1})


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (labelling(), 1),
        (labelling(labels=(7, 3, 5, 1)), 3),
        (labelling(search="axis = 1, select_last_index = 1"), 3),
        (regression(), 1),
        (regression(norm="L2"), 2),
        (regression(transform="LOGISTIC"), 2),
    ],
)
def test_a_classifiers_end_is_shortened_only_where_that_is_right(model, steps):
    feeds = {"x": np.concatenate([normal(5, 3), np.ones((1, 3), np.float32)])}
    assert len(planned_operators(model)) == steps
    assert_same(load(model).run(feeds), run_onnxruntime(model, feeds))


@in_every_mode
def test_a_small_run_that_has_come_before_still_keeps_its_options(mode):
    model = load(parse("g (float[n, 8] x) => (y) { s = Softmax(x)\n y = Log(s) }"), **mode)
    feeds = {"x": normal(4, 8) * 1000}
    for _ in range(4):
        assert np.isinf(model.run(feeds, options=LIMITS)["y"]).any()
    with pytest.raises(InputError, match="memory limit"):
        model.run(feeds, options=RunOptions(memory_limit=100))
    with pytest.raises(RunCancelled):
        model.run(feeds, options=RunOptions(cancelled=lambda: True))
    with pytest.raises(RunCancelled, match="time limit"):
        model.run(feeds, options=RunOptions(timeout=-1))
    assert model.run(feeds, options=RunOptions(profile=True)).profile


def test_a_tiny_run_that_has_come_before_is_still_stopped_in_an_operators_loop():
    model = load(parse('g (string[n] x) => (y) { y = RegexFullMatch<pattern = "a">(x) }', 20))
    feeds, asked = {"x": np.array(["a"] * 200, object)}, itertools.count()
    for _ in range(4):
        model.run(feeds, options=LIMITS)
    with pytest.raises(RunCancelled):
        model.run(feeds, options=RunOptions(cancelled=lambda: next(asked) == 20))
