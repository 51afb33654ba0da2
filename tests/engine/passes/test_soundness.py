"""Graphs that look like a rule's pattern, but on which a careless rewrite changes the answer."""

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.oracle import (
    MODES,
    assert_agrees_with_onnxruntime,
    assert_same,
    in_every_mode,
    parse,
)
from tests.support.planning import planned_operators

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("penalty", [LOWEST, -np.inf])
def test_a_selecting_mask_overwrites_the_masks_beneath_it(penalty):
    model = parse(
        """g (float[1, 3, 4] x, float[3, 3] added, bool[3, 3] seen) => (float[] y) {
            k = Transpose<perm = [0, 2, 1]>(x)
            raw = MatMul(x, k)
            padded = Add(raw, added)
            scores = Where(seen, padded, lowest)
            p = Softmax(scores)
            y = MatMul(p, x)
        }""",
        lowest=LOWEST,
    )
    assert planned_operators(model)[-1] == "Attention"
    added = np.array([[penalty] * 3, [penalty, 0, 0], [0, 0, penalty]], np.float32)
    seen = np.array([[0, 0, 0], [0, 0, 0], [1, 0, 1]], bool)
    assert_agrees_with_onnxruntime(model, {"x": normal(1, 3, 4), "added": added, "seen": seen})


@in_every_mode
def test_a_channel_with_no_variance_gives_infinities(mode):
    text = """g (float[n, 2] x) => (float[] y) {
        y = BatchNormalization<epsilon = 0.0>(x, ones, ones, ones, variance)
    }"""
    model = parse(text, ones=np.ones(2, np.float32), variance=np.array([0, 1], np.float32))
    feeds = {"x": np.array([[2, 2]], np.float32)}
    assert_same(load(model, **mode).run(feeds), load(model, **MODES["plain"]).run(feeds))


@in_every_mode
def test_a_rule_declines_operands_that_it_cannot_read(mode):
    text = """g (float[n, 4] x) => (float[] y) {
        square = Mul(x, x)
        variance = ReduceMean(square, axis)
        shifted = Add(variance, eps)
        deviation = Sqrt(shifted)
        y = Div(x, deviation)
    }"""
    model, x = parse(text, 18, axis=np.array(-1), eps=np.float32(1)), normal(2, 4)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1)
    assert_same(load(model, **mode).run({"x": x}), {"y": expected})


@in_every_mode
@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("Identity", "y = Identity(x)"),
        ("Mul", "y = Mul(x, one)"),
        ("Dropout", "y = Dropout(x)"),
    ],
)
def test_a_replaced_operator_is_never_simplified_away(name, nodes, mode):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", one=np.float32(1))
    loaded, x = load(model, custom_ops={name: lambda x, *_: -x}, **mode), normal(2)
    assert_same(loaded.run({"x": x}), {"y": -x})


@in_every_mode
def test_a_custom_operator_is_not_taken_for_a_fused_one_of_its_name(mode):
    text = """g (float[2] x) => (float[2] y) {
        half = Cast<to = 10>(x)
        unused = Relu(half)
        h = mine.Narrow(x, unused)
        y = Cast<to = 1>(h)
    }"""
    operators = {"Narrow": lambda x, _: -x}
    loaded, x = load(parse(text, domains={"mine": 1}), custom_ops=operators, **mode), normal(2)
    assert_same(loaded.run({"x": x}), {"y": -x})


def test_constants_cannot_multiply_without_bound_when_they_are_folded():
    masks = {f"m{i}": np.ones((4, *[1] * i), bool) for i in range(14)}
    nodes = "\n".join(f"c{i + 1} = Where(m{i}, c{i}, c{i})" for i in range(14))
    text = f"g (float[1] x) => (float[] y) {{ {nodes}\n y = Add(x, c14) }}"
    assert "Where" in planned_operators(parse(text, c0=np.float32(1), **masks))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_a_hidden_key_may_hold_anything(garbage):
    model = parse(
        """g (float[1, 3, 4] q, float[1, 4, 5] k, float[1, 5, 4] v, bool[5] seen) => (float[] y) {
            raw = MatMul(q, k)
            scores = Where(seen, raw, hidden)
            p = Softmax(scores)
            y = MatMul(p, v)
        }""",
        hidden=np.float32(-np.inf),
    )
    assert planned_operators(model) == ["Where", "Attention"]
    feeds = {"q": normal(1, 3, 4), "k": normal(1, 4, 5), "v": normal(1, 5, 4)}
    feeds["k"][..., 3:] = garbage
    assert_agrees_with_onnxruntime(model, feeds | {"seen": np.arange(5) < 3})
