"""Every mode gives ONNX Runtime's answers for graphs that nobody wrote."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tenserve_engine import InputError, load
from tests.support.oracle import MODES, assert_same, onnxruntime_session
from tests.support.random_graphs import random_graph, seeds

TOLERANCE = 2e-4
"""As a share of the largest value, or of 1."""


def assert_close(actual, expected, label, *, only_where_finite=False):
    """NaN and infinity count as one, since fusing may turn either into the other."""
    assert list(actual) == list(expected), label
    for name, want in expected.items():
        got, where = actual[name], f"{label}, output {name}"
        assert isinstance(got, np.ndarray), where
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        if want.dtype.kind == "f":
            got, want = (np.where(np.isfinite(x), x, np.nan) for x in (got, want))
            if only_where_finite:
                got, want = (np.where(np.isnan(got) | np.isnan(want), 0, x) for x in (got, want))
        ordinary = np.abs(want[np.abs(want) < 1e3]) if want.dtype.kind == "f" else np.zeros(0)
        atol = TOLERANCE * ordinary.max(initial=1)
        assert_same(got, want, rtol=TOLERANCE, atol=atol, label=where)


def requests(graph):
    """Several shapes through one model. Each comes twice, as the second run reuses a plan."""
    sizes = graph.draw_sizes()
    yield "first", graph.feeds(sizes)
    yield "resized", graph.feeds(graph.draw_sizes())
    yield "again", graph.feeds(sizes)
    yield "empty", graph.feeds(graph.draw_sizes(empty=True))
    yield "nan", graph.feeds(sizes, special=[np.nan])
    yield "infinite", graph.feeds(sizes, special=[graph.pick(np.inf, -np.inf)])
    yield "last", graph.feeds(sizes)


def expected_of(kind, feeds, plain, session):
    """The plain path's answer, checked against ONNX Runtime's. None if it refuses empty input."""
    try:
        expected = plain.run(feeds)
    except InputError:
        if kind != "empty":
            raise
        expected = None
    try:
        reference = session.run(None, {name: x.copy() for name, x in feeds.items()})
    except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
        if kind != "empty":
            raise
        return expected
    assert expected is not None, "only ONNX Runtime takes this empty input"
    reference = dict(zip(expected, reference, strict=True))
    # The standard leaves open what many operators make of NaN, and of reducing nothing.
    vague = kind in ("empty", "nan", "infinite")
    assert_close(expected, reference, f"plain, {kind}", only_where_finite=vague)
    return expected


def assert_outliers_stay_put(graph, plain, models):
    """An output that a huge input leaves alone on the plain path must be left alone on all."""
    clean, huge = graph.feeds(graph.draw_sizes()), graph.pick(99999, 1e12, 3e38)
    polluted = graph.with_outliers(clean, -huge, huge)
    expected, *moved = (plain.run(feeds) for feeds in (clean, *polluted))
    kept = {name: (x == moved[0][name]) & (x == moved[1][name]) for name, x in expected.items()}

    def where_kept(outputs):
        return {name: np.where(kept[name], x, 0) for name, x in outputs.items()}

    for mode, model in models.items():
        assert_close(where_kept(model.run(polluted[0])), where_kept(expected), f"{mode}, outlier")


@pytest.mark.parametrize("seed", seeds("0:60"))
def test_every_path_agrees(seed):
    graph = random_graph(seed)
    # Pytest shows this when the test fails.
    print(onnx.printer.to_text(onnx.helper.make_graph(graph.nodes, "nodes", [], [])))
    model = graph.model().SerializeToString()
    original = bytearray(model)
    session = onnxruntime_session(model)
    models = {mode: load(model, **keywords) for mode, keywords in MODES.items()}
    plain = models.pop("plain")
    answers = []
    for kind, feeds in requests(graph):
        before = {name: x.copy() for name, x in feeds.items()}
        expected = expected_of(kind, feeds, plain, session)
        if expected is not None:
            answers += [(m.run(feeds), expected, f"{mode}, {kind}") for mode, m in models.items()]
        assert_same(feeds, before, rtol=0, atol=0, label=f"the {kind} inputs")
    # Compared only now, so that a later run that overwrites an earlier answer is caught.
    for actual, expected, label in answers:
        assert_close(actual, expected, label)
    assert_outliers_stay_put(graph, plain, models)
    assert model == original, "the weights, which are read in place, have changed"
