"""torch's EmbeddingBag, and loops that only look like it."""

import numpy as np
import pytest

from tenserve_engine import InputError, RunOptions, load
from tests.support.arrays import INT64_MAX, ints, normal
from tests.support.oracle import assert_agrees_with_onnxruntime, in_every_mode, parse
from tests.support.planning import planned_operators

GRAPH = """g (int64[n] ids, int64[bags] starts, int64[bags] ends, float[n] weights) => (float[] y) {
    count = Size(starts)
    y = Loop(count, yes) <body = b (int64 i, bool go) => (bool more, float[] bag) {
        more = Identity(yes)
        first = Gather(starts, i)
        last = Gather(ends, i)
        start = Unsqueeze(first, zero)
        end = Unsqueeze(last, zero)
        chosen = Slice(ids, start, end, zero)
        rows = Gather(table, chosen)
        factors = Slice(weights, start, end, zero)
        column = Unsqueeze(factors, one)
        weighted = Mul(rows, column)
        bag = ReduceSum<keepdims = 0>(rows, zero)
    }>
}"""
FEEDS = {
    "ids": ints(3, 0, -1, 4, 4, 2, 1),
    "weights": normal(7),
    "starts": ints(0, 2, 2, 4, -3, 6, -99, 1),
    "ends": ints(2, 2, 4, INT64_MAX, -1, 3, 1, 6),
}


def variant(old="", new=""):
    assert old in GRAPH
    constants = {"yes": True, "zero": [0], "one": [1], "two": [2], "three": 3}
    return parse(GRAPH.replace(old, new), 18, table=normal(5, 5), **constants)


@pytest.mark.parametrize(
    ("old", "new", "is_fused"),
    [
        ("", "", True),
        ("ReduceSum", "ReduceMean", True),
        ("ReduceSum", "ReduceMax", True),
        ("(rows, zero)", "(weighted, zero)", True),
        ("Identity(yes)", "Identity(go)", True),
        ("Identity(yes)", "Less(i, three)", False),
        ("keepdims = 0", "keepdims = 1", False),
        ("ReduceSum", "ReduceL1", False),
        ("(rows, zero)", "(rows)", False),
        ("end, zero)", "end, zero, two)", False),
        ("last = Gather(ends, i)", "last = Gather(ends, three)", False),
        ("rows = Gather(table,", "t = Cast<to = 1>(i) u = Add(table, t) rows = Gather(u,", False),
    ],
)
def test_only_a_true_bag_is_fused(old, new, is_fused):
    model = variant(old, new)
    assert ("Loop" not in planned_operators(model)) == is_fused
    assert_agrees_with_onnxruntime(model, FEEDS)


@in_every_mode
def test_no_bags(mode):
    y = load(variant(), **mode).run(FEEDS | {"starts": ints(), "ends": ints()})["y"]
    assert y.shape == (0, 5)


@in_every_mode
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": FEEDS["ids"] + 1}, "index 5 is outside"),
        ({"ends": ints(1)}, "too few offsets|index 1 is outside"),
        ({"weights": normal(3)}, "3 weights for 7|do not broadcast"),
    ],
)
def test_bad_bags_are_refused(change, cause, mode):
    with pytest.raises(InputError, match=cause):
        load(variant("(rows, zero)", "(weighted, zero)"), **mode).run(FEEDS | change)


def test_overlapping_bags_obey_the_memory_limit():
    many = np.zeros(10**4, np.int64)
    feeds = FEEDS | {"ids": many, "starts": many, "ends": many + len(many)}
    with pytest.raises(InputError, match="memory limit"):
        load(variant()).run(feeds, options=RunOptions(memory_limit=2**24))
