import numpy as np
import pytest
import tritonclient.http as triton

import tenserve
from tenserve.wire.datatypes import datatype_of
from tests.support.calls import at_once, statistics
from tests.support.oracle import run_onnxruntime
from tests.support.server import PATIENCE, serving
from tests.support.zoo import EVERYTHING, ZOO_MODELS, model_folder, read_cases

NAMES = ZOO_MODELS if EVERYTHING else ["minilm-fp32", "sklearn-pipeline", "sklearn-mlp"]
EXACT = {"minilm-fp32", "resnet18", "resnet50", "mobilenetv2-random", "sklearn-mlp"}
MERGED = EXACT | {"vit-base", "magika"}


@pytest.fixture(scope="module")
def server():
    with serving(
        *map(model_folder, NAMES), "--batch-delay-ms", 100, "--run-timeout", PATIENCE
    ) as running:
        yield running


def assert_close(actual, expected, share):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=share * np.abs(expected).max(initial=0)
        )
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name in EXACT])
def test_tritonclient_gets_onnxruntimes_answers(server, name):
    folder = model_folder(name)
    with triton.InferenceServerClient(server.address, network_timeout=PATIENCE) as client:
        for feeds in read_cases(folder).values():
            expected = run_onnxruntime(folder / "model.onnx", feeds)
            for binary in (True, False):
                inputs = [
                    triton.InferInput(key, list(x.shape), datatype_of(x.dtype)).set_data_from_numpy(
                        x, binary
                    )
                    for key, x in feeds.items()
                ]
                outputs = [triton.InferRequestedOutput(key, binary) for key in expected]
                result = client.infer(name, inputs, outputs=outputs)
                for key, value in expected.items():
                    assert_close(result.as_numpy(key), value, 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_simultaneous_callers_get_their_solo_answers(server, name):
    base = read_cases(model_folder(name))["inputs"]
    first = next(iter(base))
    distinct = [base | {first: np.roll(base[first], shift)} for shift in range(4)]
    callers = 32 if name == "minilm-fp32" else 8
    with tenserve.Client(server.url, timeout=PATIENCE, trust_env=False) as client:
        alone = [client.infer(name, inputs) for inputs in distinct]
        before = statistics(server, name)["execution_count"]
        together = at_once(lambda n: client.infer(name, distinct[n % 4]), range(callers))
    for n, answer in enumerate(together):
        for key, value in answer.items():
            assert_close(value, alone[n % 4][key], 1e-5)
    if name in MERGED:
        assert statistics(server, name)["execution_count"] - before < callers
