"""Makes the generator that suits a graph."""

from tenserve_engine.compile.pipeline import CompileOptions
from tenserve_engine.errors import LoadError
from tenserve_engine.generation.generator import Generator
from tenserve_engine.generation.paged import PagedDecoder
from tenserve_engine.generation.ports import Ports
from tenserve_engine.generation.rewrite import Unrecognised, step_graph
from tenserve_engine.generation.serial import SerialDecoder
from tenserve_engine.runner import Runner

DEFAULT_CONTEXT = 8192
DEFAULT_CACHE_BYTES = 2**30


def generator_for(runner: Runner, context: int | None, cache_bytes: int) -> Generator:
    context = DEFAULT_CONTEXT if context is None else context
    for name, size, least in ("context", context, 2), ("cache_bytes", cache_bytes, 1):
        if type(size) is not int or size < least:
            raise ValueError(f"{name} must be a whole number from {least} up, but got {size!r}")
    graph, operators = runner.source.graph, runner.operators
    ports = Ports.of(graph, operators)
    try:
        step = step_graph(graph, ports, operators, runner.options.cache, context, cache_bytes)
    except Unrecognised as cause:
        # A masked language model has the same inputs and outputs as a decoder with no cache.
        if not ports.gives_cache:
            raise LoadError(f"the model cannot generate: it has no past, and {cause}") from None
        return Generator(SerialDecoder(runner, ports, context, cache_bytes), str(cause))
    # Even a small model gets kernels, since BLAS rounds a row differently among other rows.
    kernels = runner.options.kernels is not False
    options = CompileOptions(
        threads=runner.options.threads,
        cache=runner.options.cache,
        kernels=kernels,
        ordinary_sizes=False,
    )
    paged = PagedDecoder(step, cache_bytes, operators, options)
    return Generator(paged, "tokens meet only in causal attention, which reads the engine's cache")
