"""Works out, from names alone, which values a run is given and which it must compute."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Array, Value
from tenserve_engine.signature.names import Names, listing
from tenserve_engine.signature.specs import ValueSpec


@dataclass(frozen=True, slots=True)
class Binding:
    """The values behind a call's names, in one canonical order, so that calls share programs."""

    given: dict[Value, ValueSpec]
    wanted: tuple[Value, ...]
    reordered: tuple[str, ...]
    """The outputs' names in the caller's order, if that is not the order of `wanted`."""


def bind_names(names: Names, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Binding:
    """Find a call's values, and check that it gives enough. No `outputs` means the model's own."""
    graph = names.graph
    given = _supplied(names, inputs)
    own = {value.name: value for value in graph.outputs}
    chosen = {name: own.get(name) or names.find(name, "output") for name in outputs} or own
    wanted = {name: chosen[name] for name in [*own, *sorted(chosen)] if name in chosen}

    nodes = graph.nodes_needed_for(wanted.values(), given)
    needed = {value for node in nodes for value in node.operands}.union(wanted.values())
    absent = [value for value in graph.inputs if value in needed and value not in given]
    missing = [spec for spec in map(names.spec, absent) if spec.kind != "optional"]
    if len(missing) == 1:
        raise InputError(f"input {missing[0].name!r} is missing; it must be {missing[0]}")
    if missing:
        raise InputError(f"inputs {listing(spec.name for spec in missing)} are missing")

    given.update(absent)
    inner = sorted(given.difference(graph.inputs), key=lambda value: value.name)
    ordered = [value for value in graph.inputs if value in given] + inner
    return Binding(
        {value: names.input_spec(value) for value in ordered},
        tuple(wanted.values()),
        () if list(chosen) == list(wanted) else tuple(chosen),
    )


def stand_ins(inputs: Sequence[Value], given: Mapping[Value, Any]) -> dict[Value, Any]:
    """A value for each input that a call leaves out because its outputs do not need it.

    Optimized steps may take a shared dimension from such an input, so it has the right shape.
    """
    sizes = {
        dim: size
        for value, x in given.items()
        for dim, size in zip(value.shape or (), getattr(x, "shape", ()), strict=False)
    }

    def stand_in(value: Value) -> Array | None:
        if value.shape is None:
            return None
        shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in value.shape]
        return np.broadcast_to(np.zeros((), value.dtype), shape)

    return {value: stand_in(value) for value in inputs if value not in given}


def frontier(names: Names, inputs: Collection[str]) -> list[str]:
    """The last values on the way to the outputs that these inputs are enough for."""
    graph = names.graph
    reached = _supplied(names, inputs)
    blocked = set(graph.inputs) - reached
    for node in graph.nodes:
        if not blocked.isdisjoint(node.operands):
            blocked.update(value for value in node.outputs if value not in reached)
        elif not reached.isdisjoint(node.operands):
            reached.update(node.outputs)

    # What follows from constants alone is left out, unless it is an output: any run can make it.
    last = {value for value in reached if names.get(value.name) is value}
    last.update(value for value in graph.outputs if value not in blocked)
    remaining = graph.nodes_needed_for(graph.outputs, last)
    needed = [*graph.outputs, *(value for node in remaining for value in node.operands)]
    return list(dict.fromkeys(value.name for value in needed if value in last))


def _supplied(names: Names, inputs: Collection[str]) -> set[Value]:
    values = {names.find(name, "input") for name in inputs}
    for value in values:
        if value.constant is not None and names.is_read_by_subgraph(value):
            raise InputError(f"constant {value.name!r} cannot be replaced: a subgraph reads it")
    return values
