"""What sentence-transformers does after the encoder: pooling, dense layers and normalization."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from msgspec import Struct

from tenserve.errors import SetupError
from tenserve.tasks.folder import Folder

Layer: TypeAlias = Callable[[np.ndarray], np.ndarray]


def _weighted_mean(tokens: np.ndarray, skipped: int) -> Any:
    return np.average(tokens, 0, np.arange(len(tokens), dtype=np.float32) + skipped + 1)


# By mode: its flag in older files, and its function of the tokens that follow `skipped` others.
_MODES: dict[str, tuple[str, Callable[[np.ndarray, int], np.ndarray]]] = {
    "cls": ("cls_token", lambda tokens, _: tokens[0]),
    "max": ("max_tokens", lambda tokens, _: tokens.max(0)),
    "mean": ("mean_tokens", lambda tokens, _: tokens.sum(0) / len(tokens)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda tokens, _: tokens.sum(0) / math.sqrt(len(tokens)),
    ),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens, _: tokens[-1]),
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + np.array([math.erf(v / math.sqrt(2)) for v in x], x.dtype)) / 2,
}
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        path = PurePosixPath(self.path, name)
        if path.is_absolute() or ".." in path.parts:
            raise SetupError(f"modules.json: the path {self.path!r} is outside the folder")
        return str(path)


class _DenseConfig(Struct):
    activation_function: str = "Tanh"
    use_residual: bool = False


@dataclass
class Modules:
    """What a folder says should follow its encoder."""

    modes: list[str] = field(default_factory=list)
    """The pooling modes; empty if the folder does not name any."""
    include_prompt: bool = True
    normalizes: bool | None = None
    later: list[_Module] = field(default_factory=list)
    """The modules between pooling and the final normalization."""

    @classmethod
    def of(cls, folder: Folder) -> "Modules":
        found = cls()
        if folder.find("modules.json"):
            listed = folder.parse("modules.json", list[_Module])
            found.normalizes = bool(listed) and listed[-1].kind == "Normalize"
        elif folder.find("1_Pooling/config.json"):
            listed = [_Module("Pooling", "1_Pooling")]
        else:
            return found
        for module in listed[:-1] if found.normalizes else listed:
            if module.kind == "Pooling":
                found._read_pooling(folder, module.file("config.json"))
            elif module.kind not in ("Transformer", "Dropout"):
                found.later.append(module)
        return found

    def _read_pooling(self, folder: Folder, name: str) -> None:
        if not folder.find(name):
            return
        config = folder.parse(name, dict[str, Any])
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        named = config.get("pooling_mode") or flagged
        self.modes = list(map(str, named if isinstance(named, list) else [named]))
        self.include_prompt = bool(config.get("include_prompt", True))
        if unknown := set(self.modes) - _MODES.keys():
            raise SetupError(f"{name}: there is no pooling mode {min(unknown)!r}")

    def layers(self, folder: Folder, width: int | None) -> tuple[list[Layer], int | None]:
        """The functions of the later modules, and the width that they make of `width`."""
        layers: list[Layer] = []
        for module in self.later:
            if module.kind == "Normalize":
                layers.append(normalize)
            elif module.kind == "Dense":
                layer, width = _load_dense(folder, module, width)
                layers.append(layer)
            else:
                raise SetupError(f"modules.json: the module {module.type} is not supported")
        return layers, width


def pool(tokens: np.ndarray, modes: list[str], skipped: int) -> np.ndarray:
    """One vector for all but the first `skipped` tokens."""
    return np.concatenate([_MODES[mode][1](tokens[skipped:], skipped) for mode in modes])


def normalize(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / max(math.sqrt(np.square(vector).sum()), 1e-12))


def _dense(weight: np.ndarray, bias: np.ndarray, activation: Layer, x: np.ndarray) -> np.ndarray:
    # BLAS would wake threads of its own for this.
    return activation(np.einsum("ij,j->i", weight, x) + bias)


def _load_dense(folder: Folder, module: _Module, width: int | None) -> tuple[Layer, int]:
    config = folder.parse(module.file("config.json"), _DenseConfig)
    activation = _ACTIVATIONS.get(config.activation_function.rpartition(".")[2])
    if activation is None or config.use_residual:
        what = "a residual" if activation else config.activation_function
        raise SetupError(f"{module.path}: a dense layer with {what} is not supported")
    name = module.file("model.safetensors")
    try:
        tensors = _read_safetensors(folder.read_bytes(name))
        weight = tensors["linear.weight"]
        outputs, inputs = weight.shape
        bias = tensors.get("linear.bias", np.zeros(outputs, np.float32)).reshape(outputs)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{name} does not hold a dense layer's weights: {error}") from None
    if width not in (None, inputs):
        raise SetupError(f"{name} takes {inputs} numbers, but pooling gives {width}")
    return partial(_dense, weight, bias, activation), outputs


def _read_safetensors(data: bytes) -> dict[str, np.ndarray]:
    """The format is the length of a JSON header, the header, and then the tensors' bytes."""
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], _FLOATS[entry["dtype"]])
        .reshape(entry["shape"])
        .astype(np.float32)
        for name, entry in entries.items()
    }
