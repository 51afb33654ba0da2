"""The node tests that ship with the onnx package."""

import os
import pickle
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


@dataclass(frozen=True)
class NodeTest:
    name: str
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float


def _as_value(item):
    if isinstance(item, list):
        return [_as_value(element) for element in item]
    if item is None:
        return None
    array = numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)
    return array.astype(object) if array.dtype.kind == "U" else array


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = load_model_tests(kind="node")
    tests = []
    for case in cases:
        ((inputs, outputs),) = case.data_sets
        name, model = case.name.removeprefix("test_"), case.model.SerializeToString()
        inputs, outputs = _as_value(list(inputs)), _as_value(list(outputs))
        tests.append(NodeTest(name, model, inputs, outputs, case.rtol, case.atol))
    return tests


@cache
def node_tests(folder: Path):
    """onnx computes them when asked, which is slow, so they are kept in this folder."""
    saved = folder / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if not saved.exists():
        partial = saved.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(_generate()))
        partial.replace(saved)
    return pickle.loads(saved.read_bytes())
