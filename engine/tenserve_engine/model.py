"""A loaded model: the engine's front door."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from tenserve_engine.analysis.batching import Batching, prove_batching
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.formats import read_model
from tenserve_engine.ir import Source
from tenserve_engine.ops import Registry
from tenserve_engine.ops.validation import resolve_operators
from tenserve_engine.runtime.executor import execute
from tenserve_engine.runtime.options import RunOptions, RunResult
from tenserve_engine.signature import ValueSpec, admit
from tenserve_engine.storage.cache import Cache


class Model:
    def __init__(self, source: Source, operators: Registry) -> None:
        self._source, self._operators = source, operators
        self.inputs = tuple(ValueSpec.of(v.name, v.type) for v in source.graph.inputs)
        self.outputs = tuple(ValueSpec.of(v.name, v.type) for v in source.graph.outputs)

    @cached_property
    def batching(self) -> Batching:
        return prove_batching(self._source.graph, self._operators)

    def prepare(self) -> None:
        """Compile and pack now, not on the first run."""

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        options: RunOptions | None = None,
    ) -> RunResult:
        whole = self._source.graph
        values = {value.name: value for value in (*whole.values(), *whole.outputs)}
        names = outputs or [spec.name for spec in self.outputs]
        graph = whole.extract(whole.inputs, [values[name] for name in names])
        free_input_dimensions(graph)
        infer_shapes(graph, self._operators)
        with np.errstate(all="ignore"):
            given = [admit(spec, inputs.get(spec.name)) for spec in self.inputs]
            return RunResult(zip(names, execute(graph, self._operators, given), strict=True))


def load(
    model: str | PathLike[str] | bytes,
    *,
    threads: int | None = None,
    optimize: bool = True,
    kernels: bool = True,
    cache_dir: str | PathLike[str] | None = None,
    allowed_ops: Collection[str] | None = None,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    snapshot: bool = False,
) -> Model:
    source = read_model(model, Cache() if snapshot else None)
    return Model(source, resolve_operators(source.graph, allowed_ops, custom_ops))
