"""Keeps one model's programs, and finds the one for each call."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.compile.background import (
    BackgroundBuilds,
    Compiler,
    NotCompiled,
    refuse_to_compile,
)
from tenserve_engine.compile.pipeline import (
    CompileOptions,
    OptimizedGraph,
    compile_program,
    optimize_graph,
    pack_graph,
    plan_program,
    prune_program,
)
from tenserve_engine.decline import Decline
from tenserve_engine.errors import InputError
from tenserve_engine.ir import Expr, Source, Value
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.program import Program, shapes_of
from tenserve_engine.runtime.shape_cache import Plan
from tenserve_engine.runtime.steps import Step
from tenserve_engine.signature.admit import admit, admitter
from tenserve_engine.signature.binding import Binding, bind_names, stand_ins
from tenserve_engine.signature.catalog import Catalog
from tenserve_engine.signature.names import Names
from tenserve_engine.signature.packing import Packing
from tenserve_engine.signature.shared_dims import shared_dims
from tenserve_engine.storage.residency import Memory, memory_of

_MOST_PROGRAMS = 8
_MOST_PRUNED_PROGRAMS = 64
_MOST_BINDINGS = 64
_MOST_CALLS = 512
_COMPILING = Decline("its kernels are still being compiled")
_ARRAYS = np.ndarray, np.generic


class ProgramKey(NamedTuple):
    """A part of the file's graph, and how it is compiled."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    options: CompileOptions


@dataclass(frozen=True, slots=True)
class BoundCall:
    """All that a run needs to know of a call's names, types and shapes, which have been checked."""

    program: Program
    plan: Plan
    admitters: tuple[tuple[str, Callable[[Any], Any]], ...]
    """For each of the program's inputs: the caller's name for it, and what admits its value."""
    reordered: tuple[str, ...]
    """The outputs in the caller's order, if that is not the program's."""
    is_whole: bool
    """Whether the call gives only the model's own inputs, and wants only its outputs."""


class Runner:
    """A model's file and operators, and the programs that have been compiled from them.

    Ordinary calls share one program, pruned for those that want only some outputs. A call that
    gives or wants an inner value has a program of its own, of which a few are kept.
    """

    def __init__(self, source: Source, operators: Registry, options: CompileOptions) -> None:
        self.source, self.operators, self.options = source, operators, options
        self.catalog = Catalog(source.graph, operators)
        self.names = Names(source, self.catalog)
        self.bind_names = lru_cache(_MOST_BINDINGS)(partial(bind_names, self.names))
        graph = source.graph
        self.whole = ProgramKey(tuple(graph.inputs), tuple(dict.fromkeys(graph.outputs)), options)
        self.packed = self.whole._replace(options=replace(options, packed=True))
        self._programs: dict[ProgramKey, Program] = {}
        self._prune = lru_cache(_MOST_PRUNED_PROGRAMS)(prune_program)
        self._calls: dict[tuple[Any, ...], BoundCall] = {}
        self._lock = threading.Lock()
        self._optimized: dict[ProgramKey, OptimizedGraph] = {}
        """Graphs left by the packing proof. They hold unpacked weights, so any build drops them."""
        self._compiles_in_background = False
        self.background = BackgroundBuilds()

    def prepare(self, packed: bool, wait: bool) -> None:
        """Build the usual programs. Without `wait`, no later build waits for the compiler."""
        self._compiles_in_background = not wait
        keys = [self.whole, self.packed] if packed and self.packing.packs else [self.whole]
        self._ensure(keys)
        if wait:
            self.background.wait()

    def program(self, key: ProgramKey) -> Program:
        """The program for a part of the graph, compiled now if it is not kept."""
        return self._programs.get(key) or self._ensure([key])

    @cached_property
    def packing(self) -> Packing:
        """Whether the model packs. The graphs that the proof optimizes are kept for `_build`."""
        inputs, outputs, options = self.packed
        if not any(isinstance(size, Expr) for value in inputs for size in value.shape or ()):
            return Packing(False, "no input has a dimension of open size")
        graph = self.source.graph.extract(inputs, outputs)
        optimized, spare = optimize_graph(graph, self.operators, options), {}
        suits_whole = options.optimize and optimized.shared_dims == shared_dims(inputs)
        if suits_whole and not self._programs:
            spare[self.whole] = optimized.copy()
        packing = pack_graph(optimized, self.operators)
        if packing.packs and not self._programs:
            spare[self.packed] = optimized
        self._optimized = spare
        return packing

    def packed_program(self, outputs: tuple[str, ...]) -> Program:
        """The program that serves several requests at once, for some of the model's outputs."""
        program = self.program(self.packed)
        return program if outputs == program.output_names else self._prune(program, outputs)

    def planned_steps(self) -> Iterator[Step]:
        """The steps of an ordinary run, those of subgraphs included."""
        steps = self.program(self.whole).block.all_steps()
        return (step for step in steps if not step.finishes_kernel)

    def bind(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, unfused: bool, builds: bool
    ) -> BoundCall | None:
        """The call's program and plan, found in one lookup if such a call has been seen.

        With `unfused`, the file's own nodes run. Without `builds`, nothing is compiled, and the
        answer is None if something would have to be.
        """
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a dict by name, but got {type(inputs).__name__}")
        if isinstance(outputs, str):
            raise InputError(f"outputs must be a list of names, such as [{outputs!r}]")
        outputs = () if outputs is None else tuple(outputs)
        key: list[Any] = [outputs, unfused]
        for name, x in inputs.items():
            key += (name, type(x), x.dtype, x.shape) if isinstance(x, _ARRAYS) else (name, type(x))
        calls = self._calls  # If a program is replaced meanwhile, this dict is dropped too.
        call = calls.get(tuple(key))
        if call is None and (call := self._bind_anew(inputs, outputs, unfused, builds)):
            if len(calls) >= _MOST_CALLS:
                calls.clear()
            calls[tuple(key)] = call
        return call

    def memory(self) -> Memory:
        programs = list(self._programs.values())
        arrays = [*self.source.graph.arrays(), *self.options.cache.arrays_in_use()]
        held = memory_of(arrays + [x for program in programs for x in program.constants()])
        return held._replace(private=held.private + sum(p.plans.nbytes for p in programs))

    def _ensure(self, keys: Sequence[ProgramKey]) -> Program:
        """Build those of these programs that are not kept, and return the last."""
        with self._lock:
            for key in keys:
                if key not in self._programs:
                    self._make_room()
                    if self._compiles_in_background:
                        self._programs[key] = self._build_without_waiting(key)
                    else:
                        self._programs[key] = self._build(key)
            self._optimized = {}
            return self._programs[keys[-1]]

    def _build(self, key: ProgramKey, compiler: Compiler | None = None) -> Program:
        options = replace(key.options, compiler=compiler)
        if optimized := self._optimized.pop(key, None):
            return plan_program(optimized, self.operators, options)
        graph = self.source.graph.extract(key.inputs, key.outputs)
        for twin, value in zip(graph.inputs, key.inputs, strict=True):
            twin.type = self.source.defaults.get(value) or value.type
        return compile_program(graph, self.operators, options)

    def _build_without_waiting(self, key: ProgramKey) -> Program:
        """The program if its kernels are cached, or else a numpy one that it will replace."""
        with suppress(NotCompiled):
            return self._build(key, refuse_to_compile)
        interim = self._build(key._replace(options=replace(key.options, kernels=_COMPILING)))
        self.background.start(partial(self._build, key), partial(self._replace, key))
        return interim

    def _replace(self, key: ProgramKey, program: Program) -> None:
        """Later calls get this program. A run in progress keeps the one that it began with."""
        with self._lock:
            if key in self._programs:
                self._programs[key] = program
                self._forget_calls()

    def _forget_calls(self) -> None:
        self._prune.cache_clear()
        self._calls = {}

    def _bind_anew(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...], unfused: bool, builds: bool
    ) -> BoundCall | None:
        binding = self.bind_names(tuple(inputs), outputs)
        given = {
            value: admit(spec, inputs.get(value.name)) for value, spec in binding.given.items()
        }
        key = self._key_for(binding, unfused)
        absent = stand_ins(key.inputs, given)
        shapes = shapes_of([given.get(value, absent.get(value)) for value in key.inputs])
        program = self._accepting(key, shapes, builds)
        if program is None:
            return None
        if binding.wanted != key.outputs:
            program = self._prune(program, tuple(value.name for value in binding.wanted))
        admitters: dict[Value, Callable[[Any], Any]]
        admitters = {value: partial(_constant, x) for value, x in absent.items()} | {
            value: admitter(spec, inputs.get(value.name)) for value, spec in binding.given.items()
        }
        ordered = tuple((value.name, admitters[value]) for value in key.inputs)
        plan = program.plan_for(shapes)
        return BoundCall(program, plan, ordered, binding.reordered, key == self.whole)

    def _key_for(self, binding: Binding, unfused: bool) -> ProgramKey:
        options = replace(self.options, optimize=False, kernels=False) if unfused else self.options
        defaults = tuple(value for value in binding.given if value in self.source.defaults)
        inputs, outputs = self.whole.inputs + defaults, self.whole.outputs
        if set(binding.given).issubset(inputs) and set(binding.wanted).issubset(outputs):
            return ProgramKey(inputs, outputs, options)
        return ProgramKey(tuple(binding.given), binding.wanted, options)

    def _accepting(self, key: ProgramKey, shapes: tuple[Ints, ...], builds: bool) -> Program | None:
        """The most optimized program for this part that is right for inputs of these shapes."""
        find = self.program if builds else self._programs.get
        program = find(key)
        if program and not program.accepts_shared_dims(shapes):
            key = key._replace(options=replace(key.options, share_dims=False))
            program = find(key)
        if program and not program.accepts(shapes):
            program = find(key._replace(options=replace(key.options, ordinary_sizes=False)))
        return program

    def _make_room(self) -> None:
        """Drop the oldest program for a part of the graph. Those for the whole of it stay."""
        ends = self.whole.inputs, self.whole.outputs
        parts = [key for key in self._programs if (key.inputs, key.outputs) != ends]
        if len(parts) >= _MOST_PROGRAMS:
            del self._programs[parts[0]]
            self._forget_calls()


def _constant(value: Any, _: Any) -> Any:
    return value
