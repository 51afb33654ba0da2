"""Runs one model's graph, or any part of it."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine import passes
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.compile import shared_dims as ties
from tenserve_engine.compile.planner import Planner
from tenserve_engine.compile.shared_dims import Tie
from tenserve_engine.compile.workload import KernelShare, Workload
from tenserve_engine.errors import OutOfMemory
from tenserve_engine.host import available_threads
from tenserve_engine.ir import Array, Graph, Node, Value
from tenserve_engine.ops import Registry
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.runtime import blas
from tenserve_engine.runtime.executor import Observer, Run, Settle, current_run
from tenserve_engine.runtime.footprint import Footprint
from tenserve_engine.runtime.options import Estimate, RunOptions, RunResult
from tenserve_engine.runtime.reports import NanTracer, Profiler
from tenserve_engine.runtime.shape_cache import Plans
from tenserve_engine.storage.cache import Cache

_DEFAULT_OPTIONS = RunOptions()
_MOST_PARTS = 8


class _Part(NamedTuple):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    as_is: bool = False
    """The file's own nodes must run, unfused."""
    is_tied: bool = True
    """Dimensions of one name are taken to be equal."""


class _Prepared(NamedTuple):
    plans: Plans
    ties: Sequence[Tie]
    needs_blas: bool
    """Without much for BLAS to do, its idle threads would only spin on the kernels' cores."""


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
        self._workload = Workload(graph)
        self._compiled = self._workload.is_worth_compiling if kernels is None else kernels
        self._lend: Callable[[int], AbstractContextManager[Settle]] | None = None
        self._whole = _Part(tuple(graph.inputs), tuple(dict.fromkeys(graph.outputs)))
        self._parts: dict[_Part, _Prepared] = {}
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Optimize, compile and pack for an ordinary run."""
        self._prepared(self._whole)

    def planned_nodes(self) -> Iterable[Node]:
        """The nodes of an ordinary run, subgraphs included; `origins` leads back to the file."""
        return self._prepared(self._whole).plans.program.nodes

    def run(
        self, given: Mapping[Value, Any], wanted: Mapping[str, Value], options: RunOptions | None
    ) -> RunResult:
        """Compute `wanted` from admitted values, which must be enough for it."""
        options = options or _DEFAULT_OPTIONS
        part = _Part(tuple(given), tuple(wanted.values()), options.trace_nan)
        inputs = list(given.values())
        plans, assumed, needs_blas = self._prepared(part)
        if assumed and not ties.hold(assumed, inputs):
            plans, _, needs_blas = self._prepared(part._replace(is_tied=False))
        threads = min(options.threads or self._threads, self._threads)
        # Setting BLAS's threads takes longer than a run too small for it to use several.
        limits_blas = not self._workload.is_serial(sum([getattr(x, "size", 1) for x in inputs]))
        if limits_blas:
            blas.enter(threads if needs_blas else 1)
        try:
            if self._lend is None:
                return copy_context().run(self._run, plans, inputs, wanted, options, None)
            with self._lend(threads) as settle:
                return copy_context().run(self._run, plans, inputs, wanted, options, settle)
        finally:
            if limits_blas:
                blas.leave()

    def estimate(self, given: Mapping[Value, Any], wanted: Mapping[str, Value]) -> Estimate | None:
        """What a run would need, unless its program is yet to be built."""
        part, inputs = _Part(tuple(given), tuple(wanted.values())), list(given.values())
        prepared = self._parts.get(part)
        if prepared and not ties.hold(prepared.ties, inputs):
            prepared = self._parts.get(part._replace(is_tied=False))
        if prepared is None:
            return None
        is_serial = self._workload.is_serial(sum([getattr(x, "size", 1) for x in inputs]))
        threads = 1 if is_serial and not self._compiled else self._threads
        return Estimate(*prepared.plans.estimate(inputs), threads)

    def arrays(self) -> list[Array]:
        """The constants of every program, and the weights that its kernels have packed."""
        frames = [prepared.plans.program.frame for prepared in list(self._parts.values())]
        constants = [x for frame in frames for x in frame if x is not None]
        return constants + self._cache.arrays_in_use()

    def close(self) -> None:
        with self._lock:
            self._parts.clear()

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

    def _prepared(self, part: _Part) -> _Prepared:
        if prepared := self._parts.get(part):
            return prepared
        with self._lock:
            if part not in self._parts:
                others = [other for other in self._parts if other != self._whole]
                if len(others) >= _MOST_PARTS:
                    del self._parts[others[0]]
                try:
                    self._parts[part] = self._build(part)
                except MemoryError:
                    raise OutOfMemory("there is not enough memory to prepare the model") from None
            return self._parts[part]

    def _build(self, part: _Part) -> _Prepared:
        graph, operators = self._graph.extract(part.inputs, part.outputs), self._operators
        optimizes = self._optimize and not part.as_is
        assumed = ties.ties_between(graph.inputs) if optimizes and part.is_tied else []
        free_input_dimensions(graph)
        ties.assume(assumed, graph.inputs)
        if optimizes:
            passes.optimize(graph, operators, self._cache)
        else:
            infer_shapes(graph, operators)
        kernels = None
        if self._compiled and not part.as_is:
            from tenserve_engine.device import workspace
            from tenserve_engine.kernels import selection

            passes.lower(graph, operators)
            kernels = KernelShare(
                partial(selection.select_kernel, operators=operators, cache=self._cache)
            )
            self._lend = workspace.Workspaces(self._cache).lend
        footprint = Footprint(graph.inputs, graph.outputs)
        program = Planner(operators, self._cache, kernels).plan(graph, footprint)
        needs_blas = kernels is None or not kernels.is_nearly_all
        return _Prepared(Plans(program, footprint), assumed, needs_blas)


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
