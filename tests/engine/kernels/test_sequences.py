import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.oracle import Case, parse
from tests.support.planning import assert_kernels_agree, planned_operators


def attention(feeds, *, guarded=False):
    inputs = ", ".join(f"float[{', '.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
    weights = "undefined = IsNaN(soft)\nweights = Where(undefined, zero, soft)"
    return parse(
        f"""g ({inputs}) => (float[] y) {{
            raw = MatMul(q, k)
            scaled = Mul(raw, scale)
            scores = {"Add(scaled, mask)" if "mask" in feeds else "Identity(scaled)"}
            soft = Softmax(scores)
            {weights if guarded else "weights = Identity(soft)"}
            y = MatMul(weights, v)
        }}""",
        scale=np.float32(0.3),
        zero=np.float32(0),
    )


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((2, 3, 17, 32), (2, 3, 32, 17), (2, 3, 17, 32), (2, 1, 1, 17)),
        ((1, 2, 130, 9), (1, 2, 9, 77), (1, 2, 77, 21), (130, 77)),
        ((2, 4, 1, 64), (2, 4, 64, 45), (2, 4, 45, 64), None),
        ((1, 4, 2, 10), (1, 4, 10, 1), (1, 4, 1, 5), (1, 4, 2, 1)),
        ((2, 4, 7, 8), (2, 1, 8, 9), (2, 1, 9, 8), (1, 1, 7, 1)),
        ((6, 11, 8), (6, 8, 300), (6, 300, 8), (6, 1, 300)),
        ((1, 2, 5, 8), (1, 2, 8, 5), (1, 2, 5, 8), (3, 1, 1, 5)),
        ((2, 5, 8), (8, 6), (6, 3), None),
        ((1, 2, 0, 8), (1, 2, 8, 4), (1, 2, 4, 8), None),
    ],
)
def test_attention(q, k, v, mask):
    feeds = {"q": normal(*q), "k": normal(*k), "v": normal(*v)}
    feeds |= {"mask": normal(*mask)} if mask else {}
    model = attention(feeds)
    assert planned_operators(model) == ["Attention"]
    assert_kernels_agree(model, feeds)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_attention_with_rows_that_see_little_or_nothing(hidden, guarded):
    mask = np.where(np.tri(20, 20, -1), 0, hidden).astype(np.float32)
    feeds = {"q": normal(2, 20, 8) * 9, "k": normal(2, 8, 20), "v": normal(2, 20, 8), "mask": mask}
    assert_kernels_agree(attention(feeds, guarded=guarded), feeds)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("tokens", [1, 2, 70])
def test_onnxruntimes_attention(tokens, causal):
    mask = (np.arange(tokens) < [[tokens], [1 + tokens // 2]]).astype(np.int32)
    inputs = [normal(2, tokens, 24), normal(24, 72) / 4, normal(72), mask]
    attributes = {"num_heads": 3, "unidirectional": causal}
    case = Case("Attention", inputs, attributes, 1, "com.microsoft", constants=(1, 2))
    assert planned_operators(case.model) == ["Linear", "PaddingBias", "Attention"]
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize("shape", [(3, 1), (2, 5, 7), (300, 33), (4, 1000), (0, 8)])
def test_softmax_and_normalization(shape):
    x, vector = normal(*shape) * 5 + 20, normal(shape[-1])
    for case in (
        Case("Softmax", [x * 30]),
        Case("Softmax", [x], {"axis": 1}),
        Case("Softmax", [x], {"axis": 1}, opset=11),
        Case("LayerNormalization", [x, vector, vector[::-1].copy()], constants=(1, 2)),
        Case("RMSNormalization", [x, vector], opset=23, constants=(1,)),
    ):
        assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("steps", "batch", "size"), [(1, 1, 16), (6, 3, 11), (9, 20, 40)])
@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
@pytest.mark.parametrize("complete", [False, True])
def test_recurrence(op_type, steps, batch, size, direction, complete):
    is_lstm, sides = op_type == "LSTM", 1 + (direction == "bidirectional")
    width = (3 + is_lstm) * size
    inputs = [normal(steps, batch, 7), normal(sides, width, 7) / 3, normal(sides, width, size) / 6]
    if complete:
        lengths = (np.arange(batch) % steps + 1).astype(np.int32)
        states = [normal(sides, batch, size) for _ in range(1 + is_lstm)]
        inputs += [normal(sides, 2 * width), lengths, *states]
    attributes = {"hidden_size": size, "direction": direction}
    attributes |= {} if is_lstm else {"linear_before_reset": 1}
    case = Case(
        op_type, inputs, attributes, outputs=2 + is_lstm, constants=(1, 2, 3)[: 2 + complete]
    )
    assert_kernels_agree(case.model, case.feeds)
