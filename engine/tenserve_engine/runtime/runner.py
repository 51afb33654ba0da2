"""Runs one model's graph, or any part of it."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from tenserve_engine import passes
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.errors import EngineError
from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ops import Registry
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.runtime import blas
from tenserve_engine.runtime.cpus import available_threads
from tenserve_engine.runtime.executor import Observer, Run, Settle, current_run
from tenserve_engine.runtime.memory import Footprint
from tenserve_engine.runtime.options import RunOptions, RunResult
from tenserve_engine.runtime.planner import Planner
from tenserve_engine.runtime.plans import Plans
from tenserve_engine.runtime.reports import NanTracer, Profiler
from tenserve_engine.storage.cache import Cache

_DEFAULT_OPTIONS = RunOptions()
_MOST_PARTS = 8
_WORTH_COMPILING = 2**18
_SERIAL_WORK = 2**24
_FEWEST_WEIGHTS = 2**10
# A convolution uses each weight once for every pixel.
_CONVOLUTION_REUSE = 32

_Part = tuple[tuple[Value, ...], tuple[Value, ...], bool]
"""Inputs, outputs, and whether the file's own nodes must run as they are."""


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
        self._graph, self._operators, self._cache, self._node_id = graph, operators, cache, node_id
        self._threads = threads or available_threads()
        self._optimize = optimize
        self._weights = max(_weight_of(graph), _FEWEST_WEIGHTS)
        self._compiled = self._weights >= _WORTH_COMPILING if kernels is None else kernels
        self._lend: Callable[[int], AbstractContextManager[Settle]] | None = None
        self._whole: _Part = tuple(graph.inputs), tuple(dict.fromkeys(graph.outputs)), False
        self._parts: dict[_Part, Plans] = {}
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Optimize, compile and pack for an ordinary run."""
        self._plans(self._whole)

    def planned_nodes(self) -> Iterable[Node]:
        """The nodes of an ordinary run, subgraphs included; `origins` leads back to the file."""
        return self._plans(self._whole).program.nodes

    def run(
        self, given: Mapping[Value, Any], wanted: Mapping[str, Value], options: RunOptions | None
    ) -> RunResult:
        """Compute `wanted` from admitted values, which must be enough for it."""
        options = options or _DEFAULT_OPTIONS
        plans = self._plans((tuple(given), tuple(wanted.values()), options.trace_nan))
        threads = min(options.threads or self._threads, self._threads)
        inputs = list(given.values())
        # Setting BLAS's threads takes longer than a run too small for it to use several.
        limits_blas = self._weights * sum([getattr(x, "size", 1) for x in inputs]) > _SERIAL_WORK
        if limits_blas:
            blas.enter(threads)
        try:
            if self._lend is None:
                return copy_context().run(self._run, plans, inputs, wanted, options, None)
            with self._lend(threads) as settle:
                return copy_context().run(self._run, plans, inputs, wanted, options, settle)
        finally:
            if limits_blas:
                blas.leave()

    @np.errstate(all="ignore")
    def _run(
        self,
        plans: Plans,
        inputs: list[Any],
        names: Iterable[str],
        options: RunOptions,
        settle: Settle,
    ) -> RunResult:
        observers: list[Observer] = []
        if tracer := options.trace_nan and NanTracer(self._node_id):
            observers.append(tracer)
        if profiler := options.profile and Profiler(self._node_id):
            observers.append(profiler)
        run = Run(options, observers, settle)
        current_run.set(run)
        memory_limit.set(options.memory_limit)
        frame = plans.frame_for(inputs, run, options.memory_limit)
        run.perform(plans.program, frame)
        if settle:
            settle()
        owners: set[int] = set()
        outputs = [_callers_own(frame[slot], owners) for slot in plans.program.outputs]
        result = RunResult(zip(names, outputs, strict=True))
        if profiler:
            result.profile = profiler.report()
        if tracer:
            result.first_nan = tracer.origin
        return result

    def _plans(self, part: _Part) -> Plans:
        if plans := self._parts.get(part):
            return plans
        with self._lock:
            if part not in self._parts:
                others = [other for other in self._parts if other != self._whole]
                if len(others) >= _MOST_PARTS:
                    del self._parts[others[0]]
                try:
                    self._parts[part] = self._build(*part)
                except MemoryError:
                    raise EngineError("there is not enough memory to prepare the model") from None
            return self._parts[part]

    def _build(self, inputs: Sequence[Value], outputs: Sequence[Value], as_is: bool) -> Plans:
        graph, operators = self._graph.extract(inputs, outputs), self._operators
        free_input_dimensions(graph)
        select_kernel = None
        if self._optimize and not as_is:
            passes.optimize(graph, operators, self._cache)
        else:
            infer_shapes(graph, operators)
        if self._compiled and not as_is:
            from tenserve_engine.kernels import selection, workspace

            passes.lower(graph, operators)
            select_kernel = partial(selection.select_kernel, operators=operators, cache=self._cache)
            self._lend = workspace.Workspaces(self._cache).lend
        footprint = Footprint(graph.inputs)
        program = Planner(operators, self._cache, select_kernel).plan(graph, footprint)
        return Plans(program, footprint)


def _weight_of(graph: Graph) -> int:
    """A measure of its arithmetic that needs no input: the weights that it multiplies by."""
    work = 0
    for node in graph.all_nodes():
        weights = (value.constant for value in node.operands if value.constant is not None)
        if not node.op_type.startswith("Gather") and node.domain != "ai.onnx.ml":
            reuse = _CONVOLUTION_REUSE if "Conv" in node.op_type else 1
            work += reuse * sum(weight.size for weight in weights if weight.ndim > 1)
    return work


def _callers_own(value: Any, owners: set[int]) -> Any:
    """An output in C order that shares memory with no weight, input or other output."""
    if isinstance(value, np.ndarray):
        owner = value if value.base is None else value.base
        flags = value.flags
        if not flags.writeable or not flags.c_contiguous or id(owner) in owners:
            return value.copy()
        # A small view would take a whole buffer out of use.
        if owner is not value and getattr(owner, "nbytes", 0) > 2 * value.nbytes:
            return value.copy()
        owners.add(id(owner))
        return value
    if isinstance(value, list):
        return [_callers_own(item, owners) for item in value]
    return value
