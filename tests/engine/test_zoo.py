import numpy as np
import pytest

from tenserve_engine import load
from tests.support.oracle import MODES, assert_same, onnxruntime_session
from tests.support.zoo import EVERYTHING, ZOO_MODELS, model_folder, read_cases

# As a share of the largest value.
TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 5e-3
# Where activations are quantized, one different rounding spreads through every later layer.
QUANTIZED_COSINE = 0.99
COSTLY_CASES = {"inputs-b8s128"}


def assert_close(name, actual, expected, label):
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
        assert_same(actual, expected, rtol=0, atol=TOLERANCE, label=label)
    elif name.endswith(("int8", "qdq", "qoperator")):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
        cosine = np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected)
        assert cosine >= QUANTIZED_COSINE, label
        # With random weights, the best classes are all but tied.
        if name.startswith("resnet"):
            np.testing.assert_array_equal(actual.argmax(-1), expected.argmax(-1), label)
    else:
        share = FLOAT16_TOLERANCE if name == "minilm-fp16" else TOLERANCE
        assert_same(actual, expected, rtol=0, atol=share * np.abs(expected).max(), label=label)


@pytest.mark.parametrize("name", ZOO_MODELS)
def test_agrees_with_onnxruntime_in_every_mode(name):
    path = model_folder(name) / "model.onnx"
    cases = read_cases(path.parent)
    cases = {case: cases[case] for case in cases if EVERYTHING or case not in COSTLY_CASES}
    assert len(cases) > 1
    session = onnxruntime_session(path, fuses=name.endswith("qoperator"))
    names = [output.name for output in session.get_outputs()]
    answers = {case: session.run(names, feeds) for case, feeds in cases.items()}
    del session
    for mode, keywords in MODES.items():
        model = load(path, **keywords)
        for case, feeds in cases.items():
            actual = model.run(feeds)
            assert list(actual) == names
            for output, expected in zip(names, answers[case], strict=True):
                assert_close(name, actual[output], expected, f"{mode}, {case}: {output}")
