"""Runs one model's graph, or any part of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.executor import execute
from tenserve_engine.runtime.options import RunOptions, RunResult
from tenserve_engine.storage.cache import Cache


class Runner:
    def __init__(
        self,
        graph: Graph,
        operators: Registry,
        *,
        threads: int | None,
        optimize: bool,
        kernels: bool | None,
        cache: Cache,
        node_id: Callable[[Node], int],
    ) -> None:
        self._graph, self._operators = graph, operators

    def prepare(self) -> None:
        """Optimize, compile and pack for an ordinary run."""

    def planned_nodes(self) -> Iterable[Node]:
        """The nodes of an ordinary run, subgraphs included; `origins` leads back to the file."""
        return self._graph.extract(self._graph.inputs, self._graph.outputs).all_nodes()

    def run(
        self, given: Mapping[Value, Any], wanted: Mapping[str, Value], options: RunOptions | None
    ) -> RunResult:
        """Compute `wanted` from admitted values, which must be enough for it."""
        inputs: Sequence[Value] = list(given)
        graph = self._graph.extract(inputs, list(wanted.values()))
        free_input_dimensions(graph)
        infer_shapes(graph, self._operators)
        with np.errstate(all="ignore"):
            results = execute(graph, self._operators, list(given.values()))
        return RunResult(zip(wanted, results, strict=True))
