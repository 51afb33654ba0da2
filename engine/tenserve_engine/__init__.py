"""An inference engine for `.onnx` and `.rten` models, in numpy and compiled Python."""

from tenserve_engine.analysis.batching import Batching
from tenserve_engine.errors import (
    EngineError,
    InputError,
    LoadError,
    RunCancelled,
    UnsupportedOperators,
)
from tenserve_engine.model import Model, load
from tenserve_engine.runtime.cpus import available_threads
from tenserve_engine.runtime.options import RunOptions, RunResult
from tenserve_engine.signature import ValueSpec

__all__ = [
    "Batching",
    "EngineError",
    "InputError",
    "LoadError",
    "Model",
    "RunCancelled",
    "RunOptions",
    "RunResult",
    "UnsupportedOperators",
    "ValueSpec",
    "available_threads",
    "load",
]
