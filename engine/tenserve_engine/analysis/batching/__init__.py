"""Proves that a graph keeps the rows of a batch apart.

The claim: if requests are joined along the input axes and that run succeeds, then each request's
part of every output is what the request gets alone. It holds for requests of at least one row that
agree on every other dimension and on the inputs that have no axis, and that `Batching.admits`.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

import numpy as np

from tenserve_engine.analysis.batching.facts import (
    SHARED,
    Batch,
    Fact,
    Refusal,
    Rows,
    Shared,
    is_list_of_maps,
)
from tenserve_engine.analysis.batching.hypotheses import Axes, plausible_axes
from tenserve_engine.analysis.batching.walk import Budget, Walk
from tenserve_engine.analysis.shapes import RULE_FAILURES, free_input_dimensions, site_of
from tenserve_engine.ir import Array, Dim, Graph, Node, TensorType, Value, dims
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import Registry

__all__ = ["Batching", "prove_batching"]

_REMEMBERED_SHAPES = 512


@dataclass(frozen=True)
class Batching:
    """Whether requests may be joined into one run and split again without changing an answer."""

    safe: bool
    reason: str
    """One sentence; for a no, it names the node that stands in the way."""
    input_axes: Mapping[str, int | None] = field(default_factory=dict)
    """Where to join each input. None: requests may share a run only if theirs are equal."""
    output_axes: Mapping[str, int | None] = field(default_factory=dict)
    """Where to split each output. None: every request gets the whole of it."""
    _conditions: Sequence[tuple[Dim, Dim]] = field(default=(), repr=False, compare=False)
    _places: Mapping[dims.Symbol, tuple[str, int]] = field(
        default_factory=dict, repr=False, compare=False
    )
    _are_ordinary: Callable[[tuple[Ints, ...]], bool] | None = field(
        default=None, repr=False, compare=False
    )
    """Whether the inputs' shapes meet what the shape rules assumed."""

    def admits(self, inputs: Mapping[str, Array]) -> bool:
        """Whether a request's shapes fit each other as the proof assumed. If not, it runs alone.

        Some models read a length from one input and use it on another, and many reshape an empty
        input in another way than the rest.
        """
        shapes = tuple([getattr(inputs.get(name), "shape", ()) for name in self.input_axes])
        if self._are_ordinary and not self._are_ordinary(shapes):
            return False
        if not self._conditions:
            return True
        sizes = {symbol: inputs[name].shape[axis] for symbol, (name, axis) in self._places.items()}
        try:
            return all(
                dims.evaluate(a, sizes) == dims.evaluate(b, sizes) for a, b in self._conditions
            )
        except RULE_FAILURES:
            return False


def prove_batching(graph: Graph, operators: Registry) -> Batching:
    copy = graph.extract(graph.inputs, graph.outputs)
    try:
        return _prove(copy, operators)
    finally:
        copy.unlink()


def _prove(graph: Graph, operators: Registry) -> Batching:
    if obstacle := _unpredictable_node(graph, operators):
        return Batching(False, obstacle)

    hypotheses = plausible_axes(graph.inputs)
    free_input_dimensions(graph)
    declared = [Fact.of(value, SHARED) for value in graph.inputs]
    budget = Budget(graph)
    reasons = []
    for axes in hypotheses:
        batch = Batch()
        inputs = [_with_rows(fact, axis, batch) for fact, axis in zip(declared, axes, strict=True)]
        assumptions = Assumptions([Value(type=fact.type) for fact in inputs])
        try:
            with np.errstate(all="ignore"), assumptions.recording():
                outcomes = Walk(operators, batch, budget).outcomes(graph, inputs)
            output_axes = _output_axes(graph, outcomes, batch)
        except Refusal as refusal:
            reasons.append(str(refusal))
        else:
            return Batching(
                True,
                "every operator keeps the rows of a batch apart",
                _by_name(graph.inputs, axes),
                _by_name(graph.outputs, output_axes),
                batch.conditions,
                _places(graph.inputs, dims.symbols_of(*chain.from_iterable(batch.conditions))),
                lru_cache(_REMEMBERED_SHAPES)(assumptions.hold),
            )
    return Batching(False, reasons[0] if reasons else "no input has a dimension of open size")


def _unpredictable_node(graph: Graph, operators: Registry) -> str | None:
    for node in graph.all_nodes():
        if operators.is_custom(node):
            return f"{node!r} is a custom operator, which may mix the rows of a batch"
        if operators[node].random and not _is_switched_off(node, operators):
            return f"{node!r} draws random numbers, which requests must not share"
    return None


def _is_switched_off(node: Node, operators: Registry) -> bool:
    """A random operator keeps an axis apart only where it draws nothing, as Dropout mostly does."""
    rule = operators[node].rows
    try:
        return rule is not None and rule(site_of(node, operators), 0, 0) is not None
    except RULE_FAILURES:
        return False


def _with_rows(declared: Fact, axis: int | None, batch: Batch) -> Fact:
    if axis is None:
        return declared
    assert isinstance(declared.type, TensorType) and declared.type.shape is not None
    shape = list(declared.type.shape)
    shape[axis] = batch.size
    return Fact(Rows(axis), TensorType(declared.type.dtype, tuple(shape)))


def _places(inputs: list[Value], wanted: Set[dims.Symbol]) -> dict[dims.Symbol, tuple[str, int]]:
    """The input and axis whose size each symbol stands for."""
    return {
        symbol: (value.name, axis)
        for value in inputs
        for axis, size in enumerate(value.shape or ())
        for symbol in dims.symbols_of(size) & wanted
    }


def _output_axes(graph: Graph, outcomes: list[list[Fact]], batch: Batch) -> Axes:
    axes = []
    for value, facts in zip(graph.outputs, zip(*outcomes, strict=True), strict=True):
        found = {_output_axis(value, fact, batch) for fact in facts}
        if len(found) > 1:
            raise Refusal(f"where output {value.name!r} holds its rows depends on a branch")
        axes.append(found.pop())
    if all(axis is None for axis in axes):
        raise Refusal("no output has one part for each row of a batch")
    return tuple(axes)


def _output_axis(value: Value, fact: Fact, batch: Batch) -> int | None:
    role = fact.role
    if isinstance(role, Shared):
        return None
    if not isinstance(role, Rows):
        raise Refusal(f"output {value.name!r} depends on the number of rows in a batch")
    if is_list_of_maps(fact.type) or (fact.shape and fact.shape[role.axis] == batch.size):
        return role.axis
    raise Refusal(f"output {value.name!r} has no axis with exactly one entry for each row")


def _by_name(values: list[Value], axes: Axes) -> dict[str, int | None]:
    return {value.name: axis for value, axis in zip(values, axes, strict=True)}
