"""Real models, converted by rten-convert and by us."""

from collections import Counter

import onnx
import pytest

from tenserve_engine import RunOptions, load
from tests.support.oracle import assert_same, run_onnxruntime
from tests.support.rten import rten_convert, save
from tests.support.silero import assert_follows_stream, silero_pair
from tests.support.zoo import EVERYTHING, ZOO_MODELS, model_folder, read_cases

MODELS = [name for name in ("minilm-fp32", "resnet18", "mobilenetv2-random") if name in ZOO_MODELS]
WRITERS = {
    "converter-v1": lambda model, folder: rten_convert(model, folder, "--v1"),
    "converter-v2": rten_convert,
    "ours-v1": lambda model, folder: save(model, folder, version=1),
    "ours-v2": save,
}


def steps_of(results):
    return Counter(step.op_type for step in results.profile)


@pytest.mark.parametrize("writer", WRITERS if EVERYTHING else ["converter-v2", "ours-v1"])
@pytest.mark.parametrize("name", MODELS)
def test_is_the_twin_of_its_source(name, writer, tmp_path):
    source = model_folder(name) / "model.onnx"
    path = WRITERS[writer](onnx.load(source).SerializeToString(), tmp_path)
    model, twin = load(path), load(source)
    feeds = read_cases(source.parent)["inputs"]
    options = RunOptions(profile=True)
    results = model.run(feeds, options=options)
    for output, expected in run_onnxruntime(source, feeds).items():
        assert_same(results[output], expected, rtol=0, atol=1e-4 * abs(expected).max())
    assert model.batching.safe
    assert steps_of(results) == steps_of(twin.run(feeds, options=options))
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.fixture(scope="module", params=["theirs", "ours"])
def silero(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    source, theirs = silero_pair(folder)
    return source, theirs if request.param == "theirs" else save(source.read_bytes(), folder)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_silero_over_a_stream(silero, rate):
    source, path = silero
    assert_follows_stream(source, rate, load(path).run)
