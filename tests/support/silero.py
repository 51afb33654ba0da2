"""Silero's voice detector in both formats, and a stream of sound to compare them on."""

import os
from pathlib import Path

import numpy as np

from tests.support.oracle import assert_same, onnxruntime_session
from tests.support.rten import rten_convert
from tests.support.zoo import model_folder

CHUNKS = 50


def silero_pair(folder):
    """The paths of both files. TENSERVE_TEST_SILERO may name a folder with a published pair."""
    if published := os.environ.get("TENSERVE_TEST_SILERO"):
        return Path(published, "silero_vad.onnx"), Path(published, "silero_vad.rten")
    source = model_folder("silero-vad") / "model.onnx"
    return source, rten_convert(source.read_bytes(), folder)


def _sound(rate, length):
    time = np.arange(CHUNKS * length) / rate
    voice = sum(np.sin(2 * np.pi * 140 * k * time) / k for k in range(1, 12))
    noise = np.random.default_rng(0).normal(0, 0.01, time.size)
    sound = 0.2 * voice * np.sin(5 * time) ** 2 + noise
    return sound.astype(np.float32).reshape(CHUNKS, 1, length)


def assert_follows_stream(source, rate, run):
    """`run` gives ONNX Runtime's answers for the source, while each feeds back its own state."""
    session = onnxruntime_session(source)
    states = [value.name for value in session.get_inputs() if value.name not in ("input", "sr")]
    outputs = [value.name for value in session.get_outputs()]
    ours = theirs = [np.zeros((2, 1, 128 // len(states)), np.float32)] * len(states)
    # The newer model, which has one state, takes a little more sound at a time.
    for chunk in _sound(rate, rate // 8000 * (288 if len(states) == 1 else 256)):
        feeds = {"input": chunk, "sr": np.array(rate)}
        expected, *theirs = session.run(outputs, feeds | dict(zip(states, theirs, strict=True)))
        results = run(feeds | dict(zip(states, ours, strict=True)))
        speech, *ours = (results[name] for name in outputs)
        assert_same(speech, expected, rtol=0, atol=1e-5)
    assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
