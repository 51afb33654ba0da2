"""A loaded model: the engine's front door."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

from tenserve_engine.analysis.batching import Batching, prove_batching
from tenserve_engine.formats import read_model
from tenserve_engine.ir import Source
from tenserve_engine.ops import Registry
from tenserve_engine.ops.validation import resolve_operators
from tenserve_engine.runtime.options import RunOptions, RunResult
from tenserve_engine.runtime.runner import Runner
from tenserve_engine.signature import ValueSpec, admit
from tenserve_engine.storage.cache import Cache


class Model:
    def __init__(self, source: Source, operators: Registry, runner: Runner) -> None:
        self._source, self._operators, self._runner = source, operators, runner
        self.inputs = tuple(ValueSpec.of(v.name, v.type) for v in source.graph.inputs)
        self.outputs = tuple(ValueSpec.of(v.name, v.type) for v in source.graph.outputs)

    @cached_property
    def batching(self) -> Batching:
        return prove_batching(self._source.graph, self._operators)

    def prepare(self) -> None:
        """Compile and pack now, not on the first run."""
        self._runner.prepare()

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
        pairs = zip(whole.inputs, self.inputs, strict=True)
        given = {value: admit(spec, inputs.get(spec.name)) for value, spec in pairs}
        return self._runner.run(given, {name: values[name] for name in names}, options)

    def save(
        self,
        path: str | PathLike[str],
        *,
        version: int = 2,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Write the model as a `.rten` file."""
        from tenserve_engine.formats.rten.writer import write_rten

        write_rten(self._source, self._operators, path, version=version, metadata=metadata)


def load(
    model: str | PathLike[str] | bytes,
    *,
    threads: int | None = None,
    optimize: bool = True,
    kernels: bool | None = None,
    cache_dir: str | PathLike[str] | None = None,
    allowed_ops: Collection[str] | None = None,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    snapshot: bool = False,
) -> Model:
    cache = Cache(cache_dir)
    source = read_model(model, cache if snapshot else None)
    operators = resolve_operators(source.graph, allowed_ops, custom_ops)
    runner = Runner(
        source.graph,
        operators,
        threads=threads,
        optimize=optimize,
        kernels=kernels,
        cache=cache,
        node_id=lambda node: 0,
    )
    return Model(source, operators, runner)
