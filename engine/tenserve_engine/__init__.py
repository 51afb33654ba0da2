"""An inference engine for `.onnx` and `.rten` models, in numpy and compiled Python."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tenserve_engine.analysis.batching import Batching
from tenserve_engine.device.share import ThreadShare as ThreadShare
from tenserve_engine.errors import (
    EngineError,
    InputError,
    LoadError,
    RunCancelled,
    UnsupportedOperators,
)
from tenserve_engine.errors import MemoryLimitExceeded as MemoryLimitExceeded
from tenserve_engine.errors import OutOfMemory as OutOfMemory
from tenserve_engine.generation.generator import Generation as Generation
from tenserve_engine.generation.generator import Generator as Generator
from tenserve_engine.generation.options import GenerateOptions as GenerateOptions
from tenserve_engine.generation.options import Token as Token
from tenserve_engine.host import available_memory as available_memory
from tenserve_engine.host import available_threads
from tenserve_engine.inspection.metadata import Metadata
from tenserve_engine.inspection.nodes import NodeInfo, Nodes
from tenserve_engine.model import Description, Model, describe, load
from tenserve_engine.runtime.options import Estimate as Estimate
from tenserve_engine.runtime.options import NanOrigin, NodeTime, RunOptions, RunResult
from tenserve_engine.signature.packing import Packing as Packing
from tenserve_engine.signature.specs import ValueSpec
from tenserve_engine.storage.residency import Memory as Memory
from tenserve_engine.units import parse_size as parse_size

# What `import *` gives, which never changes. Names that are imported with `as` are public too.
__all__ = [
    "Batching",
    "Description",
    "EngineError",
    "InputError",
    "LoadError",
    "Metadata",
    "Model",
    "NanOrigin",
    "NodeInfo",
    "NodeTime",
    "Nodes",
    "RunCancelled",
    "RunOptions",
    "RunResult",
    "UnsupportedOperators",
    "ValueSpec",
    "available_threads",
    "backend",
    "describe",
    "load",
]

if TYPE_CHECKING:
    from tenserve_engine import backend
else:

    def __getattr__(name: str) -> ModuleType:
        """`backend` brings in onnx's own, which few programs need, so it waits to be asked for."""
        if name == "backend":
            return importlib.import_module(f"{__name__}.backend")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
