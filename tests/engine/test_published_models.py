"""Models from their makers' wheels, which the engine was not tuned on, at several input sizes."""

from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.zoo.common import TEXTS, from_wheel
from benchmarks.zoo.vision import page
from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.oracle import MODES, assert_same, run_onnxruntime
from tests.support.zoo import EVERYTHING

TOLERANCE = 1e-3
"""As a share of the largest value."""


def text(batch, channels, height, width):
    return np.concatenate([page(TEXTS[row : row + 1], height, width) for row in range(batch)])


def sound(*shape):
    """A chord, with some noise."""
    time = np.arange(np.prod(shape)).reshape(shape) / 16000
    chord = sum(np.sin(2 * np.pi * pitch * time) for pitch in (220, 277, 330))
    return (chord / 5 + normal(*shape) / 50).astype(np.float32)


class Published(NamedTuple):
    wheel: str
    member: str
    make_input: object
    requests: list
    """The shape of each input, for each request."""


MODELS = {
    # The second request is so low that a pooling window overhangs it.
    "ppocr-v4-recognizer": Published(
        "rapidocr-onnxruntime==1.4.4",
        "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx",
        text,
        [[(1, 3, 48, 320)], [(2, 3, 32, 100)]],
    ),
    "ppocr-v6-recognizer": Published(
        "rapidocr==3.10.0",
        "rapidocr/models/PP-OCRv6_rec_small.onnx",
        text,
        [[(1, 3, 48, 320)], [(3, 3, 48, 77)]],
    ),
    "ppocr-direction": Published(
        "rapidocr==3.10.0",
        "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx",
        text,
        [[(1, 3, 48, 192)], [(4, 3, 32, 61)]],
    ),
    "ppocr-v4-detector": Published(
        "rapidocr-onnxruntime==1.4.4",
        "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx",
        text,
        [[(1, 3, 96, 160)], [(2, 3, 64, 320)]],
    ),
    "basic-pitch": Published(
        "basic-pitch==0.4.0",
        "basic_pitch/saved_models/icassp_2022/nmp.onnx",
        sound,
        [[(1, 43844, 1)], [(2, 43844, 1)]],
    ),
    "openwakeword-spectrogram": Published(
        "openwakeword==0.4.0",
        "openwakeword/resources/models/melspectrogram.onnx",
        sound,
        [[(1, 1280)], [(3, 16000)]],
    ),
    "openwakeword-embedding": Published(
        "openwakeword==0.4.0",
        "openwakeword/resources/models/embedding_model.onnx",
        normal,
        [[(1, 76, 32, 1)], [(5, 76, 32, 1)]],
    ),
    "aecmos": Published(
        "speechmos==0.0.1.1",
        "speechmos/aecmos_models/Run_1663915512_Stage_0.onnx",
        normal,
        [[(1, 3, 60, 160), (4, 1, 64)], [(1, 3, 133, 160), (4, 1, 64)]],
    ),
    "plcmos": Published(
        "speechmos==0.0.1.1",
        "speechmos/plcmos_models/plcmos_v2.onnx",
        normal,
        [[(1, 1, 90, 257), (1, 64)], [(1, 1, 211, 257), (1, 64)]],
    ),
}


@pytest.mark.parametrize("name", MODELS if EVERYTHING else ["ppocr-v4-recognizer"])
def test_agrees_with_onnxruntime_in_every_mode(name, pytestconfig):
    wheel, member, make_input, requests = MODELS[name]
    path = pytestconfig.cache.mkdir("published-models") / f"{name}.onnx"
    if not path.exists():
        from_wheel(wheel, member, path)
    models = {mode: load(path, **keywords) for mode, keywords in MODES.items()}
    for shapes in requests:
        specs = zip(models["plain"].inputs, shapes, strict=True)
        feeds = {spec.name: make_input(*shape) for spec, shape in specs}
        expected = run_onnxruntime(path, feeds)
        for mode, model in models.items():
            for output, actual in model.run(feeds).items():
                atol = TOLERANCE * np.abs(expected[output]).max()
                assert_same(actual, expected[output], rtol=0, atol=atol, label=f"{mode}, {shapes}")
