"""Finds a graph's values by the names that callers use, and says what types they have."""

import difflib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Node, Source, Value, dtypes
from tenserve_engine.signature.catalog import Catalog
from tenserve_engine.signature.specs import ValueSpec, completed, spec_of, unrefuted

_MAX_LISTED_NAMES = 8
# Comparing a name with each of a large model's would take longer than a refusal should.
_MAX_COMPARED_NAMES = 300
_MAX_COMPARED_LENGTH = 200


class Names:
    """Inputs and outputs own their names. Other values of the main graph need a unique one."""

    def __init__(self, source: Source, catalog: Catalog) -> None:
        self.graph = source.graph
        self._source = source
        self._catalog = catalog
        self._ends = {value.name: value for value in (*self.graph.outputs, *self.graph.inputs)}

    def find(self, name: str, role: str = "value") -> Value:
        """The value of this name. `role` says, for the error, what the caller took it for."""
        value = self.get(name)
        if value is None:
            raise InputError(self._why_not(name, role))
        return value

    def get(self, name: str) -> Value | None:
        if name in self._ends:
            return self._ends[name]
        namesakes = self._namesakes.get(name, ())
        return namesakes[0] if len(namesakes) == 1 else None

    def spec(self, value: Value) -> ValueSpec:
        """The declared type of an input or output, unless disproved; the inferred one of others."""
        declared = declared_spec(self._source, value)
        if value.producer is None:
            return declared
        inferred = self._catalog.type_of(value)
        analysed = spec_of(value.name, inferred)
        if self._ends.get(value.name) is value:
            return completed(unrefuted(declared, inferred), analysed)
        return completed(analysed, unrefuted(declared, inferred))

    def input_spec(self, value: Value) -> ValueSpec:
        """What a caller must give for this value. The runner relies on its declared type."""
        if default_type := self._source.defaults.get(value):
            return spec_of(value.name, default_type)
        spec = completed(declared_spec(self._source, value), self.spec(value))
        return _widened(self._source, spec)

    def is_read_by_subgraph(self, value: Value) -> bool:
        subgraphs = [g for node in self.graph.all_nodes() for g in node.subgraphs.values()]
        return any(
            value in graph.outputs or any(value in node.inputs for node in graph.nodes)
            for graph in subgraphs
        )

    @cached_property
    def _namesakes(self) -> dict[str, list[Value]]:
        namesakes = defaultdict(list)
        for value in self.graph.values():
            if value.name:
                namesakes[value.name].append(value)
        return namesakes

    def _why_not(self, name: str, role: str) -> str:
        if not isinstance(name, str):
            return f"{role} names must be strings, but got {type(name).__name__}"
        if name in self._namesakes:
            return (
                f"{role} {name!r} is ambiguous: {len(self._namesakes[name])} values have that name"
            )
        unknown = f"unknown {role} {name[:_MAX_COMPARED_LENGTH]!r}"
        for entry, scope in self._catalog.scopes.items() if name else ():
            if entry.name == name and scope.owner is not None:
                return f"{unknown}: it exists only inside {scope.owner}"
            if entry.name == name and isinstance(entry, Node):
                outputs = listing(value.name for value in entry.outputs)
                return f"{unknown}: that is an operator, which produces {outputs}"
        ends = self.graph.inputs if role == "input" else self.graph.outputs
        own = [value.name for value in ends]
        near = nearest(name, own) or nearest(name, self._namesakes)
        hint = f" (did you mean {near!r}?)" if near else ""
        if role == "value":
            return unknown + hint
        return f"{unknown}{hint}; the model's {role}s are {listing(own)}"


def declared_spec(source: Source, value: Value) -> ValueSpec:
    """A value's type as the file gives it."""
    spec = spec_of(value.name, value.type)
    node = value.producer
    if node is None:
        return _widened(source, spec) if value.constant is None else spec
    while node.op_type == "Identity" and node.operands[0].producer is not None:
        node = node.operands[0].producer
    if node.op_type != "ZipMap":
        return spec
    labels = node.attributes.get("classlabels_strings") or node.attributes.get("classlabels_int64s")
    return replace(spec, labels=labels)


def _widened(source: Source, spec: ValueSpec) -> ValueSpec:
    if source.narrows_integers and spec.kind == "tensor" and spec.dtype == dtypes.INT32:
        return replace(spec, also_accepts=(dtypes.INT64, dtypes.BOOL))
    return spec


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` is most likely a misspelling of."""
    wanted = name[:_MAX_COMPARED_LENGTH].casefold()
    pairs = {wanted[start : start + 2] for start in range(len(wanted))}

    def remoteness(candidate: str) -> int:
        return abs(len(candidate) - len(wanted)) - 2 * sum(pair in candidate for pair in pairs)

    by_folded = {candidate[:_MAX_COMPARED_LENGTH].casefold(): candidate for candidate in candidates}
    shortlist = sorted(by_folded, key=remoteness)[:_MAX_COMPARED_NAMES]
    matches = difflib.get_close_matches(wanted, shortlist, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def listing(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    rest = len(quoted) - _MAX_LISTED_NAMES
    return (", ".join(quoted[:_MAX_LISTED_NAMES]) or "none") + (f" and {rest} more" * (rest > 0))
