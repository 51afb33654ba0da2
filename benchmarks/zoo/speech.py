"""Speech synthesis, detection and recognition."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from benchmarks.zoo.common import Cases, Feed, export, from_wheel

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def phoneme_feed(phonemes: str) -> Feed:
    """Piper's inputs. Both noise scales are zero, so its random ops have no effect."""
    table = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_bytes())
    ids = [table["phoneme_id_map"][c][0] for c in "_".join(f"^{phonemes}$")]
    scales = np.array([0, 1, 0], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def speech() -> np.ndarray:
    """One spoken sentence at 16 kHz."""
    audio = ort.InferenceSession(hf_hub_download(*VOICE)).run(None, phoneme_feed(PHONEMES))[0]
    return np.asarray(resample_poly(audio.ravel(), 320, 441), np.float32)


def whisper(path: Path) -> Cases:
    import transformers as hf

    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    audio, extract = speech(), hf.WhisperFeatureExtractor()
    mel = np.stack(extract([audio, np.tile(audio, 6)], sampling_rate=16000).input_features)
    axes = {"input_features": {0: "batch"}, "last_hidden_state": {0: "batch"}}
    export(model, lambda x: model(x)[0], path, {"input_features": mel}, axes, ["last_hidden_state"])
    return {"": {"input_features": mel[:1]}, "b2": {"input_features": mel}}


def piper(path: Path) -> Cases:
    shutil.copyfile(hf_hub_download(*VOICE), path)
    return {"": phoneme_feed(PHONEMES), "short": phoneme_feed(PHONEMES[:22] + ".")}


def silero(path: Path) -> Cases:
    """Each sample rate takes its own If branch. "b4" starts from a non-zero LSTM state."""
    from_wheel("silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx", path)
    audio, state = speech()[4000:], np.zeros((2, 4, 128), np.float32)
    batch = {"input": audio[: 4 * 576].reshape(4, 576), "state": state, "sr": np.array(16000)}
    return {
        "": {"input": audio[None, :576], "state": state[:, :1], "sr": np.array(16000)},
        "8k": {"input": audio[None, :576:2], "state": state[:, :1], "sr": np.array(8000)},
        "b4": batch | {"state": ort.InferenceSession(path).run(None, batch)[1]},
    }
