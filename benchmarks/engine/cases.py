"""The cases that the engine is timed on. A case is `MODEL` or `MODEL:INPUTS`."""

from pathlib import Path

from benchmarks.zoo.catalog import MODELS, model_folder

HEADLINE = [
    *("minilm-fp32", "minilm-fp32:s128", "minilm-fp32:b8s128", "minilm-int8:s128"),
    *("resnet18", "resnet50", "mobilenetv2-random", "vit-base"),
    *("whisper-tiny-encoder", "distilgpt2-kv:step"),
]
QUANTIZED = ["minilm-int8:s128", "minilm-q4:s128"]
QUANTIZED += [name for name in MODELS if name.endswith(("-qdq", "-qoperator"))]
OTHERS = [
    name for name in MODELS if all(case.split(":")[0] != name for case in HEADLINE + QUANTIZED)
]


def files_of(case: str) -> tuple[Path, Path]:
    """The model and the inputs of a case. Its model is in the zoo, or is a folder like those."""
    name, _, suffix = case.partition(":")
    folder = model_folder(name) if name in MODELS else Path(name)
    return folder / "model.onnx", folder / f"inputs{suffix and '-'}{suffix}.npz"
