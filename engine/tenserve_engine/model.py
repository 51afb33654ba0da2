"""`load`, `describe` and the `Model` that callers run."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any, TypeAlias

from tenserve_engine.analysis.batching import Batching, prove_batching
from tenserve_engine.analysis.type_check import check_types
from tenserve_engine.compile.pipeline import CompileOptions
from tenserve_engine.errors import EngineError, LoadError, UnsupportedOperators
from tenserve_engine.formats import read_model
from tenserve_engine.generation.generator import Generator, generate
from tenserve_engine.generation.loading import DEFAULT_CACHE_BYTES, generator_for
from tenserve_engine.generation.options import GenerateOptions
from tenserve_engine.host import available_threads
from tenserve_engine.inspection.categories import categories
from tenserve_engine.inspection.examples import example_inputs
from tenserve_engine.inspection.metadata import Metadata
from tenserve_engine.inspection.nodes import Nodes, Reporter
from tenserve_engine.ir import Array, Graph
from tenserve_engine.ops.validation import resolve_operators
from tenserve_engine.packer import run_many
from tenserve_engine.runner import Runner
from tenserve_engine.runtime.options import Estimate, RunOptions, RunResult
from tenserve_engine.signature.binding import frontier
from tenserve_engine.signature.names import declared_spec
from tenserve_engine.signature.packing import Packing
from tenserve_engine.signature.specs import ValueSpec
from tenserve_engine.storage.cache import Cache
from tenserve_engine.storage.residency import Memory

ModelFile: TypeAlias = str | PathLike[str] | bytes | bytearray | memoryview


class Model:
    """A model that is ready to run, from `load`. It is safe to use from many threads at once.

    Values are numpy arrays. A sequence is a list, a map a dict and an absent optional None.
    """

    def __init__(self, runner: Runner) -> None:
        self._open_runner: Runner | None = runner

    @property
    def _runner(self) -> Runner:
        """All that the model holds. A call takes it once, so that `close` cannot disturb it."""
        if (runner := self._open_runner) is None:
            raise EngineError("the model is closed")
        return runner

    def __repr__(self) -> str:
        if self._open_runner is None:
            return "<Model, closed>"
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"

    @cached_property
    def inputs(self) -> tuple[ValueSpec, ...]:
        """The inputs, in the file's order."""
        names = self._runner.names
        return tuple(map(names.spec, names.graph.inputs))

    @cached_property
    def defaults(self) -> tuple[ValueSpec, ...]:
        """The inputs that the file gives a default for, and that a run may therefore leave out."""
        runner = self._runner
        values = (v for v in runner.source.defaults if not runner.names.is_read_by_subgraph(v))
        return tuple(map(runner.names.input_spec, values))

    @cached_property
    def outputs(self) -> tuple[ValueSpec, ...]:
        """The outputs, as the file declares them, completed and corrected by analysis."""
        runner = self._runner
        return tuple(map(runner.names.spec, runner.whole.outputs))

    @cached_property
    def metadata(self) -> Metadata:
        """The file's format, opsets and properties, and counts of its parameters and operators."""
        return Metadata.of(self._runner.source)

    @cached_property
    def nodes(self) -> Nodes:
        """The file's operators, values and constants, subgraphs included, indexed by id."""
        runner = self._runner
        return Nodes(Reporter(runner.catalog, runner.planned_steps))

    @cached_property
    def batching(self) -> Batching:
        """Whether runs may be joined without changing an answer, why, and along which axes."""
        runner = self._runner
        return prove_batching(runner.source.graph, runner.operators)

    @cached_property
    def packing(self) -> Packing:
        """Whether `run_many` can give requests of unequal length one pass, and why.

        Finding out takes about as long as optimizing the model.
        """
        return self._runner.packing

    def spec(self, name: str) -> ValueSpec:
        """The type of any value or constant that `run` can return."""
        names = self._runner.names
        return names.spec(names.find(name))

    def categories(self, name: str) -> frozenset[str]:
        """The texts that the model's one-hot and label encoders know for a text input."""
        runner = self._runner
        return categories(runner.catalog, runner.names.find(name))

    def example_inputs(self, dims: Mapping[str, int] | None = None) -> dict[str, Any]:
        """Made-up inputs, the same on every call, that most models will accept.

        `dims` sets open dimensions by name. One that has no name goes by `input:axis`.
        """
        runner = self._runner
        return example_inputs(runner.catalog, self.inputs, dims or {})

    def prepare(self, *, packed: bool = False, wait: bool = True) -> None:
        """Optimize, compile and pack weights now, not on the first run.

        With `packed`, do so for `run_many` too. With `wait=False`, kernels that no cache has are
        compiled in a child process. Until they are, runs use numpy: they are slower, and their
        answers differ in the last digits.
        """
        self._runner.prepare(packed, wait)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        options: RunOptions | None = None,
    ) -> RunResult:
        """Run the model and return a dict of values by name. The inputs are never written to.

        `outputs` may name any value or constant outside subgraphs; by default it is the model's
        outputs. Only the nodes that they need are run, and only the inputs that they need are
        required. `inputs` may name such values too, which then replace what the model would
        compute.

        Raises `InputError` if the inputs are at fault, and `RunCancelled` as `options` directs.
        """
        runner = self._open_runner or self._runner
        call = runner.bind(inputs, outputs, options is not None and options.trace_nan, True)
        assert call is not None
        values = []
        for name, admit in call.admitters:
            values.append(admit(inputs.get(name)))
        result = call.program.run_directly(values, call.plan, options)
        if result is None:
            result = call.program.run(values, options, call.plan, runner.catalog.id_of)
        for name in call.reordered:
            result[name] = result.pop(name)
        return result

    def generator(
        self, *, context: int | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> Generator:
        """Prepare a decoder to generate for many sequences at once, with a cache of its own.

        `context` is the most tokens of a sequence, 8,192 by default, and is lowered to what the
        graph and the cache can hold. Raises `LoadError` if the model is not a decoder.
        """
        return generator_for(self._runner, context, cache_bytes)

    def generate(self, prompt: Sequence[int] | Array, **options: Any) -> Iterator[int]:
        """The ids that follow a prompt's, one at a time. The keywords are `GenerateOptions`."""
        return generate(self._shared_generator, prompt, GenerateOptions(**options))

    @cached_property
    def _shared_generator(self) -> Generator:
        return self.generator()

    def run_many(
        self,
        requests: Sequence[Mapping[str, Any]],
        *,
        outputs: Sequence[str] | None = None,
        options: RunOptions | None = None,
    ) -> list[RunResult]:
        """What `run` returns for each request, from one pass with no padding if the model packs.

        Requests may differ in their rows and lengths. Those that cannot share a pass run one by
        one. If any fails, the call raises. A pass has one memory limit, and one profile.
        """
        return run_many(self._runner, requests, outputs, options)

    def estimate(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> Estimate | None:
        """What `run` would need, from the inputs' shapes alone.

        It is quick and never builds a program: if the run would have to, the answer is None.
        Raises `InputError` if `run` would refuse the inputs' names, types or shapes.
        """
        call = self._runner.bind(inputs, outputs, unfused=False, builds=False)
        return None if call is None else call.program.estimate(call.plan)

    def memory(self) -> Memory:
        """The bytes that the model holds between runs: its weights, and all made from them."""
        runner = self._open_runner
        return Memory(0, 0) if runner is None else runner.memory()

    def close(self) -> None:
        """Let go of the file, the weights and the programs, once the runs in progress have ended.

        Later runs raise `EngineError`. Closing twice does no harm.
        """
        runner, self._open_runner = self._open_runner, None
        if runner is not None:
            runner.background.abandon()
        self.__dict__.pop("nodes", None)
        self.__dict__.pop("_shared_generator", None)

    def partial_run(
        self, inputs: Mapping[str, Any], *, options: RunOptions | None = None
    ) -> RunResult:
        """Compute all that these inputs allow.

        The result holds the outputs that were reached and the values that the rest of the model
        needs, so `run(result | other_inputs)` finishes the work without repeating any.
        """
        runner = self._runner
        reachable = frontier(runner.names, inputs)
        return self.run(inputs, outputs=reachable, options=options) if reachable else RunResult()

    def save(
        self,
        path: str | PathLike[str],
        *,
        version: int = 2,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Write the model as a `.rten` file of version 1 or 2, whole or not at all.

        `metadata` adds to the file's own. Raises `EngineError`, naming the nodes, if the format
        cannot express the model.
        """
        from tenserve_engine.formats.rten.writer import write_rten

        runner = self._runner
        write_rten(runner.source, runner.operators, path, version=version, metadata=metadata)


def load(
    model: ModelFile,
    *,
    threads: int | None = None,
    optimize: bool = True,
    kernels: bool | None = None,
    cache_dir: str | PathLike[str] | None = None,
    allowed_ops: Collection[str] | None = None,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    snapshot: bool = False,
) -> Model:
    """Load an `.onnx` or `.rten` model. Raises `LoadError` if it cannot run.

    Args:
        model: A path, or the file's bytes. The format is recognised by content.
        threads: The most that one run uses. By default, `available_threads()`.
        optimize: Fold constants and fuse operators.
        kernels: Use compiled kernels always, never, or (None) if the model is big enough to gain.
        cache_dir: Where compiled kernels and prepared weights are kept between processes.
        allowed_ops: Refuse the model if it uses any other operator.
        custom_ops: Operators written in Python, by name.
        snapshot: Map a private copy of the file. Otherwise the file itself is mapped, and
            writing to it while the model lives changes answers or kills the process.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be a whole number above 0, or None, but got {threads!r}")
    if optimize not in (True, False):
        raise TypeError(f"optimize must be True or False, but got {optimize!r}")
    if kernels not in (True, False, None):
        raise TypeError(f"kernels must be True, False or None, but got {kernels!r}")
    if isinstance(allowed_ops, str):
        raise TypeError(f"allowed_ops must be a collection of names, such as [{allowed_ops!r}]")
    cache = Cache(cache_dir)
    source = read_model(_checked(model), cache if snapshot else None)
    operators = resolve_operators(source.graph, allowed_ops, custom_ops)
    check_types(source.graph, operators)
    threads = threads or available_threads()
    options = CompileOptions(threads=threads, cache=cache, optimize=optimize, kernels=kernels)
    runner = Runner(source, operators, options)
    weakref.finalize(runner, _release_weights, source.graph).atexit = False
    return Model(runner)


def _release_weights(graph: Graph) -> None:
    """Drop the graph's weights now. Garbage that awaits a collection still refers to its nodes."""
    for value in graph.constants:
        value.constant = None
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            _release_weights(subgraph)
        node.attributes.clear()
    graph.unlink()


@dataclass(frozen=True, kw_only=True, slots=True)
class Description:
    """What a file declares, and what would keep it from loading."""

    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    metadata: Metadata
    problem: str | None
    """The message that `load` would raise."""
    unsupported_operators: tuple[str, ...]


def describe(model: ModelFile) -> Description:
    """Read a model that may not load. Raises `LoadError` only if the file cannot be read."""
    source = read_model(_checked(model))
    problem = None
    unsupported: tuple[str, ...] = ()
    try:
        check_types(source.graph, resolve_operators(source.graph))
    except UnsupportedOperators as error:
        problem, unsupported = str(error), error.operators
    except LoadError as error:
        problem = str(error)
    return Description(
        inputs=tuple(declared_spec(source, value) for value in source.graph.inputs),
        outputs=tuple(declared_spec(source, value) for value in source.graph.outputs),
        metadata=Metadata.of(source),
        problem=problem,
        unsupported_operators=unsupported,
    )


def _checked(model: object) -> ModelFile:
    if isinstance(model, str | PathLike | bytes | bytearray | memoryview):
        return model
    hint = "; pass its SerializeToString()" if hasattr(model, "SerializeToString") else ""
    raise TypeError(f"the model must be a path or bytes, but got {type(model).__name__}{hint}")
