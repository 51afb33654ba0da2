"""Numbers the operators, values and constants of a file's graph, and finds their types."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tenserve_engine.analysis.shapes import infer_shapes
from tenserve_engine.ir import Graph, Node, Value, ValueType
from tenserve_engine.ops import Registry


@dataclass(frozen=True, slots=True)
class Scope:
    """The main graph, or the subgraph that `owner` holds in one of its attributes."""

    graph: Graph
    owner: Node | None = None
    attribute: str = ""


class Catalog:
    """The ids, scopes, readers and types of a graph's entries, each worked out on first use."""

    def __init__(self, graph: Graph, operators: Registry) -> None:
        self.graph = graph
        self._operators = operators

    @cached_property
    def scopes(self) -> dict[Node | Value, Scope]:
        """Where each entry is defined. The order depends on the file alone."""
        scopes: dict[Node | Value, Scope] = {}
        for entry, scope in _walk(Scope(self.graph)):
            scopes.setdefault(entry, scope)
        return scopes

    @cached_property
    def entries(self) -> list[Node | Value]:
        """An entry's id is its place in this list."""
        return list(self.scopes)

    def id_of(self, entry: Node | Value) -> int:
        return self._ids[self._captured.get(entry, entry)]

    def consumers(self, value: Value) -> list[Node]:
        """The nodes that read a value, in subgraphs too."""
        return self._consumers.get(value, [])

    def type_of(self, value: Value) -> ValueType | None:
        """The type that follows from those of the inputs, under the file's dimension names."""
        return value.type if value.constant is not None else self._types.get(value)

    @cached_property
    def _ids(self) -> dict[Node | Value, int]:
        return {entry: index for index, entry in enumerate(self.entries)}

    @cached_property
    def _captured(self) -> dict[Node | Value, Node | Value]:
        """The outer value that each placeholder of a subgraph stands for."""
        captured: dict[Node | Value, Node | Value] = {}
        for node in self.graph.all_nodes():
            for subgraph in node.subgraphs.values():
                for inner, outer in zip(subgraph.captures, node.captures, strict=True):
                    captured[inner] = captured.get(outer, outer)
        return captured

    @cached_property
    def _consumers(self) -> dict[Node | Value, list[Node]]:
        consumers = defaultdict(list)
        for node in self.graph.all_nodes():
            for value in dict.fromkeys(filter(None, node.inputs)):
                consumers[self._captured.get(value, value)].append(node)
        return consumers

    @cached_property
    def _types(self) -> dict[Value, ValueType | None]:
        analysed = self.graph.copy()
        infer_shapes(analysed, self._operators)
        pairs = zip(_all_values(self.graph), _all_values(analysed), strict=True)
        types = {value: twin.type for value, twin in pairs}
        analysed.unlink()
        return types


def _walk(scope: Scope) -> Iterator[tuple[Node | Value, Scope]]:
    """Inputs, then each operator between its constants and its outputs, then unused constants."""
    graph = scope.graph
    own = set(graph.constants)
    yield from ((value, scope) for value in graph.inputs)
    for node in graph.nodes:
        yield from ((value, scope) for value in node.operands if value in own)
        yield node, scope
        for attribute, subgraph in node.subgraphs.items():
            yield from _walk(Scope(subgraph, node, attribute))
        yield from ((value, scope) for value in node.outputs)
    yield from ((value, scope) for value in graph.constants)


def _all_values(graph: Graph) -> Iterator[Value]:
    yield from graph.captures
    yield from graph.values()
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            yield from _all_values(subgraph)
