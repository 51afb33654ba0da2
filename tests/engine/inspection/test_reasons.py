"""Node info and profiles say which kernel ran, or why none did and what was not fused."""

import logging

import numpy as np
import pytest

from tenserve_engine import RunOptions, load
from tenserve_engine.passes import activations
from tenserve_engine.passes.patterns import ops
from tenserve_engine.passes.rewriter import rule
from tests.support.arrays import normal
from tests.support.oracle import assert_same, parse

LAYER = parse(
    """g (float[n, 8] x) => (y) {
        [dense] h = MatMul(x, w)
        [turn] t = Transpose(h)
        [total] y = CumSum(t, zero)
    }""",
    w=normal(8, 8),
    zero=0,
)


def operators_of(model):
    return {node.name: node for node in model.nodes.find(kind="operator")}


def test_node_info_and_the_profile_name_the_kernel_or_the_reason():
    model = load(LAYER, kernels=True)
    nodes = operators_of(model)
    assert nodes["dense"].kernel and nodes["dense"].no_kernel_reason is None
    assert "reads no elements" in nodes["turn"].no_kernel_reason
    assert nodes["total"].kernel is None and "no kernel" in nodes["total"].no_kernel_reason
    for step in model.run({"x": normal(2, 8)}, options=RunOptions(profile=True)).profile:
        info = nodes[step.name].to_json()
        assert (step.kernel, step.no_kernel_reason) == (info["kernel"], info["no_kernel_reason"])


@pytest.mark.parametrize(("kernels", "reason"), [(False, "turned off"), (None, "too small")])
def test_a_model_without_kernels_says_why(kernels, reason):
    assert reason in operators_of(load(LAYER, kernels=kernels))["dense"].no_kernel_reason


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("[last] y = Gemm<alpha = 2.0>(x, w)", "an alpha of 1, not 2"),
        ("[last] y = LayerNormalization<axis = 0>(x, w)", "the last axis alone"),
        (
            """t = Transpose(x)
            scores = MatMul(x, t)
            weights = Softmax(scores)
            [last] y = MatMul(weights, x)""",
            "rank 3 or 4",
        ),
        (
            """square = Mul(x, x)
            mean = ReduceMean<axes = [0, 1]>(square)
            padded = Add(mean, epsilon)
            root = Sqrt(padded)
            [last] y = Div(x, root)""",
            "one and the same axis",
        ),
    ],
)
def test_a_fusion_that_nearly_applies_says_why_not(nodes, reason):
    text = f"g (float[8, 8] x) => (y) {{ {nodes} }}"
    model = load(parse(text, w=normal(8, 8), epsilon=np.float32(1e-5)))
    (declined,) = operators_of(model)["last"].declined_fusions
    assert reason in declined


def test_a_fusion_that_applies_leaves_no_reasons():
    assert not any(node.declined_fusions for node in load(LAYER).nodes)


def test_a_rule_that_crashes_fails_the_tests_but_in_use_is_only_logged(monkeypatch, caplog):
    broken = rule(lambda x: ops.Sin(x))(lambda edit, x: x.misspelt)
    monkeypatch.setattr(activations, "RULES", [broken])
    data, x = parse("g (float[n] x) => (y) { [sine] y = Sin(x) }"), normal(3)
    with pytest.raises(pytest.fail.Exception, match="misspelt"):
        load(data).prepare()

    monkeypatch.setattr(logging.getLogger("tenserve_engine.passes.attempts"), "handlers", [])
    model = load(data)
    assert_same(model.run({"x": x})["y"], np.sin(x))
    assert "node 'sine' (Sin) is left to numpy" in caplog.text
    assert "AttributeError" in operators_of(model)["sine"].declined_fusions[0]
