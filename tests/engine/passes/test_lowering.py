"""Whole operators that have no kernel of their own are spelled in those that do."""

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.oracle import MODES, Case, assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.planning import planned_operators

QUERY, KEYS = normal(2, 4, 3, 8), normal(2, 2, 5, 8)
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
POISONED = np.where(np.arange(3)[:, None] == 2, np.nan, QUERY)
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}

# Each row: the inputs, the attributes, and whether the node is lowered.
ATTENTIONS = {
    "grouped": ([QUERY, KEYS, KEYS], {"scale": 0.3}, True),
    "packed": ([normal(2, 3, 32), normal(2, 5, 16), normal(2, 5, 12)], HEADS, True),
    "causal": ([QUERY, QUERY, QUERY], {"is_causal": 1}, True),
    "a-query-that-sees-nothing": ([QUERY, KEYS, KEYS, SEEN], {}, True),
    "a-query-that-is-nan": ([POISONED, KEYS, KEYS, SEEN], {}, True),
    "short-mask": ([QUERY, KEYS, KEYS, normal(2, 1, 3, 4)], {}, True),
    "mask-of-one-key": ([QUERY, KEYS, KEYS, normal(1)], {}, True),
    "causal-with-more-keys": ([QUERY, KEYS, KEYS], {"is_causal": 1}, False),
    "capped": ([QUERY, KEYS, KEYS], {"softcap": 2.0}, False),
}


@pytest.mark.parametrize(("inputs", "attributes", "lowered"), ATTENTIONS.values(), ids=ATTENTIONS)
def test_standard_attention(inputs, attributes, lowered):
    case = Case("Attention", inputs, attributes, opset=24)
    expected = load(case.model, **MODES["plain"]).run(case.feeds)
    for mode in "optimized", "compiled":
        model = load(case.model, **MODES[mode])
        assert_same(model.run(case.feeds), expected, label=mode)
        nodes = [step.node for step in model._runner.planned_steps()]
        assert any((n.domain, n.op_type) == ("tenserve", "Attention") for n in nodes) == lowered


@in_every_mode
@pytest.mark.parametrize(
    ("nodes", "result", "level"),
    [
        ("s = ConvInteger<pads = [1, 1, 1, 1]>(x, w, xz, wz)\n y = Cast<to = 1>(s)", "float", 0.5),
        ("y = QLinearConv<pads = [1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, xz, b)", "uint8", 1),
    ],
)
def test_quantized_convolution(nodes, result, level, mode):
    rng = np.random.default_rng(0)
    model = parse(
        f"g (uint8[n, 4, 6, 6] x) => ({result}[] y) {{ {nodes} }}",
        w=rng.integers(0, 128, (8, 4, 3, 3), np.uint8),
        b=rng.integers(-9000, 9000, 8, np.int32),
        ws=rng.uniform(0.01, 0.02, 8).astype(np.float32),
        xs=np.float32(0.1),
        ys=np.float32(0.7),
        xz=np.uint8(120),
        wz=np.uint8(60),
    )
    assert planned_operators(model) in (["IntegerConv"], ["QuantizedConv"])
    feeds = {"x": rng.integers(0, 256, (2, 4, 6, 6), np.uint8)}
    actual, expected = load(model, **mode).run(feeds)["y"], run_onnxruntime(model, feeds)["y"]
    assert actual.dtype == expected.dtype
    differences = np.abs(actual.astype(float) - expected)
    # Only a sum that lies on the border between two levels may round the other way.
    assert differences.max() <= level and np.mean(differences > 0.5) < 0.01
