"""Preparation: a graph and options go in, and a program comes out."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from tenserve_engine import passes
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.compile.background import Compiler
from tenserve_engine.compile.blocks import pruned
from tenserve_engine.compile.planner import Planner
from tenserve_engine.compile.workload import Workload, weight_uses
from tenserve_engine.decline import Decline
from tenserve_engine.errors import OutOfMemory
from tenserve_engine.ir import Graph, Node
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops import Registry
from tenserve_engine.passes.packing import pack
from tenserve_engine.runtime.program import Program
from tenserve_engine.signature.packing import Measure, Packing
from tenserve_engine.signature.shared_dims import (
    SharedDim,
    assume_equal,
    likely_shared_dims,
    shared_dims,
)
from tenserve_engine.storage.cache import Cache

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """How a graph is compiled. Equal options give the same program."""

    threads: int
    """The most that one run uses."""
    cache: Cache
    optimize: bool = True
    """Fold constants and fuse operators."""
    kernels: bool | Decline | None = True
    """Use compiled kernels always, never, or (None) if the graph is big enough to gain.

    A `Decline` means never, and gives the reason that reports show.
    """
    compiler: Compiler | None = field(default=None, compare=False)
    """What makes machine code that no cache has; by default numba, in this process."""
    share_dims: bool = True
    """Optimize as if dimensions of one name were equal. `Program.accepts` checks that they are."""
    ordinary_sizes: bool = True
    """Optimize as if no size were 0 or huge where that matters. `Program.accepts` checks it."""
    packed: bool = False
    """Build the program that serves several requests at once, for a graph that packs."""


@dataclass(eq=False, kw_only=True)
class OptimizedGraph:
    """A graph between the passes and the planner, and what the program must know of its source."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    workload: Workload
    shared_dims: tuple[SharedDim, ...]
    assumptions: Assumptions

    def __post_init__(self) -> None:
        weakref.finalize(self, self.graph.unlink).atexit = False

    def copy(self) -> "OptimizedGraph":
        return replace(self, graph=self.graph.copy())


def compile_program(graph: Graph, operators: Registry, options: CompileOptions) -> Program:
    """Optimize a graph, choose its kernels and pack their weights.

    The graph is used up, so that the program holds no weight twice: pass a copy.
    """
    optimized = optimize_graph(graph, operators, options)
    if options.packed:
        pack_graph(optimized, operators)
    return plan_program(optimized, operators, options)


@contextmanager
def _reporting_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise OutOfMemory("there is not enough memory to prepare the model") from None


@_reporting_memory()
def optimize_graph(graph: Graph, operators: Registry, options: CompileOptions) -> OptimizedGraph:
    """The first stage: rewrite the graph in place, or only infer its types."""
    shared = (likely_shared_dims if options.packed else shared_dims)(graph.inputs)
    free_input_dimensions(graph)
    if options.packed or (options.optimize and options.share_dims):
        assume_equal(shared, graph.inputs)
    may_assume = options.packed or (options.optimize and options.ordinary_sizes)
    optimized = OptimizedGraph(
        graph=graph,
        input_names=tuple(value.name for value in graph.inputs),
        output_names=tuple(value.name for value in graph.outputs),
        workload=Workload.of(graph, operators),
        shared_dims=shared,
        assumptions=Assumptions(graph.inputs if may_assume else ()),
    )
    with optimized.assumptions.recording():
        if options.optimize:
            passes.optimize(graph, operators, options.cache)
        else:
            infer_shapes(graph, operators)
    return optimized


@_reporting_memory()
def pack_graph(optimized: OptimizedGraph, operators: Registry) -> Packing:
    """Rewrite a graph that was optimized as `packed` to serve several requests, if it can."""
    graph, shared, assumptions = optimized.graph, optimized.shared_dims, optimized.assumptions
    inputs = graph.inputs
    extent = pack(graph, operators, partial(weight_uses, operators=operators))
    if isinstance(extent, Decline):
        return Packing(False, extent.reason)
    # Its inputs are now lists, whose items `Packing` checks and whose sizes no plan sees.
    optimized.shared_dims, optimized.assumptions = (), Assumptions()
    optimized.workload = optimized.workload._replace(serial_elements=0)

    def accepts(shapes: Sequence[Ints]) -> bool:
        return all(dim.holds(shapes) for dim in shared) and assumptions.hold(shapes)

    measure = Measure(inputs, extent, accepts)
    reason = "its weights are applied to each token alone, so all requests can share them"
    return Packing(True, reason, measure.token_axes, measure)


@_reporting_memory()
def plan_program(
    optimized: OptimizedGraph, operators: Registry, options: CompileOptions
) -> Program:
    """The last stage, which uses the graph up: choose kernels, pack weights and number values."""
    no_kernels = _why_no_kernels(optimized.workload, options)
    if no_kernels is None:
        passes.lower(optimized.graph, operators)
    planner = Planner(operators, options.cache, _selector(operators, options, no_kernels))
    block = planner.plan(optimized.graph, with_prologue=options.optimize)
    return Program(
        block=block,
        input_names=optimized.input_names,
        output_names=optimized.output_names,
        shared_dims=optimized.shared_dims,
        assumes_shared_dims=options.optimize and options.share_dims,
        assumptions=optimized.assumptions,
        threads=options.threads,
        serial_elements=optimized.workload.serial_elements,
        needs_blas=planner.needs_blas,
        operators=operators,
    )


def prune_program(program: Program, outputs: Sequence[str]) -> Program:
    """A program that computes only these of the outputs. It is quick, and shares all weights."""
    positions = [program.output_names.index(name) for name in outputs]
    return replace(program, block=pruned(program.block, positions), output_names=tuple(outputs))


def _why_no_kernels(workload: Workload, options: CompileOptions) -> Decline | None:
    if isinstance(options.kernels, Decline):
        return options.kernels
    if options.kernels is False:
        return Decline("kernels are turned off")
    if options.kernels is None and not workload.is_worth_compiling:
        return Decline("the model is too small to gain from kernels")
    from tenserve_engine.device.device import default_device  # It loads LLVM.
    from tenserve_engine.device.linker import KernelsUnavailable

    try:
        default_device().start(options.cache, options.compiler)
    except KernelsUnavailable as error:
        _log.warning("the model runs in numpy, several times slower, because %s", error)
        return Decline(str(error))
    return None


def _selector(
    operators: Registry, options: CompileOptions, no_kernels: Decline | None
) -> Callable[[Node], Kernel | Decline]:
    if no_kernels is not None:
        return lambda node: no_kernels
    from tenserve_engine.kernels.selection import select_kernel

    return partial(
        select_kernel, operators=operators, cache=options.cache, compiler=options.compiler
    )
