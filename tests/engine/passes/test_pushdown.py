"""A Gather of one token, moved above the last layer."""

import numpy as np
import pytest

from tenserve_engine import InputError, RunOptions, load
from tests.support.arrays import normal
from tests.support.oracle import assert_agrees_with_onnxruntime, in_every_mode, parse
from tests.support.planning import planned_operators

GRAPH = """g (float[batch, n, 8] x, float[batch, n, 8] skip, float[batch, m, 8] other)
    => (float[] y) {
    projected = MatMul(x, a)
    summed = Add(projected, skip)
    normed = LayerNormalization(summed, gain)
    wide = MatMul(normed, b)
    active = Tanh(wide)
    narrow = MatMul(active, c)
    last = Add(narrow, summed)
    y = Gather<axis = 1>(last, first)
}"""
FEEDS = {"x": normal(2, 5, 8), "skip": normal(2, 5, 8), "other": normal(2, 1, 8)}


def variant(*changes):
    text = GRAPH
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    weights = {"a": normal(8, 8), "b": normal(8, 16), "c": normal(16, 8), "gain": normal(8)}
    return parse(text, 18, first=0, final=-1, one=[1], two=[0, 1], **weights)


@pytest.mark.parametrize(
    ("changes", "narrowed"),
    [
        ([], 3),
        ([("first", "final")], 3),
        ([("first", "one")], 3),
        ([("axis = 1", "axis = -2")], 3),
        ([("axis = 1", "axis = 0")], 3),
        ([("axis = 1", "axis = 2")], 0),
        ([("first", "two")], 0),
        ([("(float[] y)", "(float[] y, float[] last)")], 0),
        ([("(float[] y)", "(float[] y, float[] summed)")], 2),
        ([("(float[] y)", "(float[] y, float[] active)")], 1),
        ([("Tanh(wide)", "Softmax<axis = 1>(wide)")], 1),
        ([("LayerNormalization(", "LayerNormalization<axis = 1>(")], 2),
        # Which of the two sizes is 1 is known only at run time.
        ([("Add(narrow, summed)", "Add(narrow, other)")], 0),
    ],
)
def test_products_compute_only_the_token_that_is_read(changes, narrowed):
    model = variant(*changes)
    steps = planned_operators(model)
    assert steps[steps.index("Gather") :].count("Linear") == narrowed
    assert_agrees_with_onnxruntime(model, FEEDS)


@in_every_mode
def test_a_token_that_is_not_there_is_refused(mode):
    empty = {name: x[:, :0] for name, x in FEEDS.items()}
    with pytest.raises(InputError, match="index 0"):
        load(variant(), **mode).run(empty)


def test_moved_products_are_still_packed():
    model = load(variant())
    requests = [{name: normal(1, length, 8) for name in FEEDS} for length in (3, 1, 6)]
    assert model.packing.packs
    for request, result in zip(requests, model.run_many(requests), strict=True):
        np.testing.assert_allclose(result["y"], model.run(request)["y"], atol=1e-5, strict=True)


def test_moved_steps_answer_for_their_own_nodes():
    model = load(variant())
    profile = model.run(FEEDS, options=RunOptions(profile=True)).profile
    named = [[model.nodes[i].op_type for i in sorted(step.node_ids)] for step in profile]
    assert named == [
        ["Gather"],
        ["Gather"],
        ["MatMul", "Add"],
        ["LayerNormalization"],
        ["MatMul", "Tanh"],
        ["MatMul", "Add"],
        ["Gather"],
    ]
