"""Preparation: a graph and options go in, and a program comes out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tenserve_engine import passes
from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.compile.background import Compiler
from tenserve_engine.compile.blocks import pruned
from tenserve_engine.compile.planner import Planner
from tenserve_engine.compile.workload import is_worth_compiling, most_serial_elements, weight_uses
from tenserve_engine.decline import Decline
from tenserve_engine.errors import OutOfMemory
from tenserve_engine.ir import Expr, Graph, Node
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops import Registry
from tenserve_engine.passes.packing import Extent, pack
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


def compile_program(graph: Graph, operators: Registry, options: CompileOptions) -> Program:
    """Optimize a graph, choose its kernels and pack their weights.

    The graph is used up, so that the program holds no weight twice: pass a copy.
    """
    try:
        return _compile(graph, operators, options)
    except MemoryError:
        raise OutOfMemory("there is not enough memory to prepare the model") from None
    finally:
        graph.unlink()


def prove_packing(graph: Graph, operators: Registry, options: CompileOptions) -> Packing:
    """Whether a program of this graph can be `packed`. The graph is used up."""
    if not any(isinstance(size, Expr) for value in graph.inputs for size in value.shape or ()):
        return Packing(False, "no input has a dimension of open size")
    try:
        shared, assumptions = _optimize(graph, operators, replace(options, packed=True))
        inputs, extent = graph.inputs, _pack(graph, operators)
    except MemoryError:
        raise OutOfMemory("there is not enough memory to prepare the model") from None
    finally:
        graph.unlink()
    if isinstance(extent, Decline):
        return Packing(False, extent.reason)

    def accepts(shapes: Sequence[Ints]) -> bool:
        return all(dim.holds(shapes) for dim in shared) and assumptions.hold(shapes)

    measure = Measure(inputs, extent, accepts)
    reason = "its weights are applied to each token alone, so all requests can share them"
    return Packing(True, reason, measure.token_axes, measure)


def prune_program(program: Program, outputs: Sequence[str]) -> Program:
    """A program that computes only these of the outputs. It is quick, and shares all weights."""
    positions = [program.output_names.index(name) for name in outputs]
    return replace(program, block=pruned(program.block, positions), output_names=tuple(outputs))


def _compile(graph: Graph, operators: Registry, options: CompileOptions) -> Program:
    input_names = tuple(value.name for value in graph.inputs)
    output_names = tuple(value.name for value in graph.outputs)
    serial_elements = most_serial_elements(graph, operators)
    no_kernels = _why_no_kernels(graph, operators, options)
    shared, assumptions = _optimize(graph, operators, options)
    if options.packed:
        # Its inputs are lists, whose items `Packing` has checked and whose sizes no plan sees.
        shared, assumptions, serial_elements = (), Assumptions(), 0
        _pack(graph, operators)
    if no_kernels is None:
        passes.lower(graph, operators)

    planner = Planner(operators, options.cache, _selector(operators, options, no_kernels))
    block = planner.plan(graph, with_prologue=options.optimize)
    return Program(
        block=block,
        input_names=input_names,
        output_names=output_names,
        shared_dims=shared,
        assumes_shared_dims=options.optimize and options.share_dims,
        assumptions=assumptions,
        threads=options.threads,
        serial_elements=serial_elements,
        needs_blas=planner.needs_blas,
        operators=operators,
        cache=options.cache,
    )


def _optimize(
    graph: Graph, operators: Registry, options: CompileOptions
) -> tuple[tuple[SharedDim, ...], Assumptions]:
    """Rewrite the graph, or only infer its types. Returns what was assumed of its inputs."""
    shared = (likely_shared_dims if options.packed else shared_dims)(graph.inputs)
    free_input_dimensions(graph)
    if options.packed or (options.optimize and options.share_dims):
        assume_equal(shared, graph.inputs)
    may_assume = options.packed or (options.optimize and options.ordinary_sizes)
    assumptions = Assumptions(graph.inputs if may_assume else ())
    with assumptions.recording():
        if options.optimize:
            passes.optimize(graph, operators, options.cache)
        else:
            infer_shapes(graph, operators)
    return shared, assumptions


def _pack(graph: Graph, operators: Registry) -> Extent | Decline:
    return pack(graph, operators, partial(weight_uses, operators=operators))


def _why_no_kernels(graph: Graph, operators: Registry, options: CompileOptions) -> Decline | None:
    if isinstance(options.kernels, Decline):
        return options.kernels
    if options.kernels is False:
        return Decline("kernels are turned off")
    if options.kernels is None and not is_worth_compiling(graph, operators):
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
