"""What several builders share."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Cases = dict[str, Feed]
"""Inputs by the name of the case; the default one has no name."""

TEXTS = [
    "The quick brown fox jumps over the lazy dog near the old river bank.",
    "How do I reset my password?",
    "Heavy rain closed the mountain pass on Tuesday, and crews expect to reopen it by Friday.",
    "Preheat the oven to 180 degrees and bake for 25 minutes.",
]


def from_wheel(requirement: str, member: str, path: Path) -> None:
    """Copy one file out of its makers' wheel, without installing the package."""
    with tempfile.TemporaryDirectory() as tmp:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--ignore-requires-python", "-d", tmp, requirement], check=True)
        with zipfile.ZipFile(next(Path(tmp).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(member))


def export(
    module: Any,
    call: Callable[..., Any],
    path: Path,
    feed: Feed,
    axes: dict[str, dict[int, str]],
    outputs: list[str],
    dynamo: bool = False,
) -> None:
    """Export call(*inputs), which uses module's weights, with one of torch's two exporters."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    options: dict[str, Any] = {"opset_version": 17, "dynamic_axes": axes}
    if dynamo:
        options = {"opset_version": 20, "dynamic_shapes": (tuple(axes[k] for k in feed),)}
    args = tuple(torch.from_numpy(x) for x in feed.values())
    names: dict[str, Any] = {"input_names": list(feed), "output_names": outputs}
    with torch.no_grad():
        torch.onnx.export(Wrapper().eval(), args, path, dynamo=dynamo, **names, **options)
