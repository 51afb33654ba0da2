"""The zoo's models, and how each one gets into its folder."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from filelock import FileLock

from benchmarks.zoo.common import Cases, Feed


class Recipe(NamedTuple):
    """A builder is imported only when it is used, since each needs packages of its own."""

    module: str
    function: str
    arguments: tuple[object, ...] = ()
    needs_torch: bool = False


MODELS = {
    **{f"minilm-{k}": Recipe("text", "minilm", (k,)) for k in ("fp32", "int8", "fp16", "q4")},
    "piper-ljspeech": Recipe("speech", "piper"),
    "silero-vad": Recipe("speech", "silero"),
    "magika": Recipe("small", "magika"),
    "ppocr-det": Recipe("vision", "ocr_detector"),
    **{f"sklearn-{k}": Recipe("small", "classifier", (k,)) for k in ("pipeline", "gbt", "mlp")},
    **{f"resnet{n}": Recipe("vision", "resnet", (n,), needs_torch=True) for n in (18, 50)},
    "mobilenetv2-random": Recipe("vision", "mobilenet", needs_torch=True),
    **{
        f"{source}-{form}": Recipe("quantized", "static", (source, form), needs_torch=True)
        for source in ("resnet50", "mobilenetv2-random")
        for form in ("qdq", "qoperator")
    },
    "vit-base": Recipe("vision", "vit", needs_torch=True),
    "distilgpt2-kv": Recipe("text", "decoder", ("distilbert/distilgpt2", False), needs_torch=True),
    "smollm2-kv": Recipe(
        "text", "decoder", ("HuggingFaceTB/SmolLM2-135M-Instruct", True), needs_torch=True
    ),
    "whisper-tiny-encoder": Recipe("speech", "whisper", needs_torch=True),
}


def default_root() -> Path:
    return Path(os.environ.get("TENSERVE_ZOO_DIR") or Path.home() / ".cache" / "model-zoo")


def model_folder(name: str, root: Path | None = None) -> Path:
    """The model's folder, built if it is missing. Several processes may ask at once."""
    folder = (root or default_root()) / name
    if not folder.exists():
        recipe = MODELS[name]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.exists():
                _build(recipe, folder)
    return folder


def read_cases(folder: Path) -> Cases:
    """Every input file of a model, by its name without `.npz`."""
    cases = {}
    for path in sorted(folder.glob("inputs*.npz"), key=lambda path: path.stem):
        with np.load(path) as arrays:
            cases[path.stem] = dict(arrays)
    return cases


def model_and_row(name: str) -> tuple[Path, Feed]:
    """The model's file, and the first row of its default inputs."""
    folder = model_folder(name)
    return folder / "model.onnx", {key: x[:1] for key, x in read_cases(folder)["inputs"].items()}


def _build(recipe: Recipe, destination: Path) -> None:
    builder = getattr(importlib.import_module(f"benchmarks.zoo.{recipe.module}"), recipe.function)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".") as scratch:
        folder = Path(scratch, destination.name)
        folder.mkdir()
        cases = builder(*recipe.arguments, folder / "model.onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        for case, feed in cases.items():
            session.run(None, feed)
            np.savez(folder / f"inputs{case and '-'}{case}.npz", allow_pickle=False, **feed)
        folder.rename(destination)
