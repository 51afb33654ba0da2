"""Works out, from names alone, which values a run is given and which it must compute."""

from collections.abc import Collection
from dataclasses import dataclass

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Value
from tenserve_engine.signature.names import Names, listing
from tenserve_engine.signature.specs import ValueSpec


@dataclass(frozen=True, slots=True)
class Call:
    """Values are in one canonical order, so that equal calls share the runner's program."""

    given: tuple[tuple[str, Value, ValueSpec], ...]
    wanted: dict[str, Value]
    reordered: tuple[str, ...]
    """The outputs in the caller's order, if that is another."""


def resolve_call(names: Names, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Call:
    """With no `outputs`, the model's own are wanted."""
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
    return Call(
        tuple((value.name, value, names.input_spec(value)) for value in ordered),
        wanted,
        () if list(chosen) == list(wanted) else tuple(chosen),
    )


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
