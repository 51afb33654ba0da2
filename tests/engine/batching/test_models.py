import numpy as np
import pytest

from tenserve_engine import load
from tests.support.batching import assert_rows_kept_apart
from tests.support.cases import BATCH_CASES
from tests.support.zoo import ZOO_MODELS, model_folder, read_cases

REFUSED_AT = {
    "batch_softmax_over_rows": "Softmax",
    "batch_dynamic_quantize": "DynamicQuantizeLinear",
    "batch_reshape_to_one": "ReduceMean",
    "batch_squeeze_without_axes": "Squeeze",
    "minilm-int8": "DynamicQuantizeLinear",
    "piper-ljspeech": "RandomNormalLike",
}
AXES_OTHER_THAN_0 = {
    "batch_axis_second": {"x": 1, "y": 1},
    "silero-vad": {"state": 1, "sr": None, "stateN": 1},
}


def assert_verdict(name, batching):
    assert batching.safe == (name not in REFUSED_AT), batching.reason
    assert REFUSED_AT.get(name, "") in batching.reason
    axes = {**batching.input_axes, **batching.output_axes}
    assert {k: axis for k, axis in axes.items() if axis != 0} == AXES_OTHER_THAN_0.get(name, {})


def reversed_along_last_axis(feeds, batching):
    """Another valid request of the same shape."""
    return {
        name: array if batching.input_axes[name] is None else np.flip(array, -1)
        for name, array in feeds.items()
    }


@pytest.mark.parametrize("name", BATCH_CASES)
def test_case(name):
    model = load(BATCH_CASES[name].data)
    assert_verdict(name, model.batching)
    if model.batching.safe:
        assert_rows_kept_apart(model.run, model.batching, BATCH_CASES[name].requests)


@pytest.mark.parametrize("name", ZOO_MODELS)
def test_zoo_model(name):
    folder = model_folder(name)
    model = load(folder / "model.onnx")
    assert_verdict(name, model.batching)
    if model.batching.safe:
        feeds = read_cases(folder)["inputs"]
        assert model.batching.admits(feeds)
        requests = [reversed_along_last_axis(feeds, model.batching), feeds]
        assert_rows_kept_apart(model.run, model.batching, requests)


def test_a_transformer_saved_as_rten_is_still_safe(tmp_path):
    load(model_folder("minilm-fp32") / "model.onnx").save(tmp_path / "model.rten")
    assert_verdict("minilm-fp32", load(tmp_path / "model.rten").batching)
