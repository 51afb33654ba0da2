"""Links a graph whose values are only named: orders its nodes and makes captures explicit.

A reader of any format fills in drafts. A key is whatever the format refers to a value by, and
`str(key)` becomes the value's name. A subgraph reads an outer value by using its key.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tenserve_engine.errors import LoadError
from tenserve_engine.ir import Array, Graph, Node, Value, ValueType

MAX_DEPTH = 30
MAX_NODES = 1_000_000
TOO_DEEP = f"subgraphs are nested more than {MAX_DEPTH} deep"
TOO_LARGE = f"the model has more than {MAX_NODES:,} nodes and captured values"

Key: TypeAlias = Hashable


@dataclass(slots=True, repr=False)
class NodeDraft:
    """None is a skipped input or output, and a subgraph is a `GraphDraft` attribute."""

    op_type: str
    inputs: list[Key | None]
    outputs: list[Key | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    domain: str = ""
    name: str = ""

    def __repr__(self) -> str:
        outputs = [Value(_name(key)) for key in self.outputs[:1]]
        return repr(Node(self.op_type, [], outputs, name=self.name))


@dataclass(slots=True, eq=False)
class GraphDraft:
    inputs: list[Key]
    outputs: list[Key]
    nodes: list[NodeDraft]
    constants: list[tuple[Key, Array]] = field(default_factory=list)
    types: dict[Key, ValueType | None] = field(default_factory=dict)
    """What the file declares of inputs and of the results of nodes."""
    name: str = ""


def assemble(draft: GraphDraft) -> Graph:
    """The graph, or a LoadError for undefined or repeated names, cycles and excessive size."""
    return _Assembler().graph(draft, _Scope(None, {}))


class _Scope:
    """The values that one graph can see."""

    def __init__(self, outer: _Scope | None, captured: dict[Value, None]) -> None:
        self.depth: int = 0 if outer is None else outer.depth + 1
        self._outer = outer
        self._captured = captured  # An ordered set, shared by the subgraphs of one node.
        self._placeholders: dict[Value, Value] = {}
        self._values: dict[Key, Value] = {}

    def define(self, key: Key, value: Value, definer: object) -> Value:
        if self._values.setdefault(key, value) is not value:
            raise LoadError(f"{definer} defines {value.name!r}, which is already defined")
        return value

    def read(self, key: Key, reader: object) -> Value:
        value = self._values.get(key)
        if value is not None:
            return value
        if self._outer is None:
            raise LoadError(f"{reader} needs {str(key)!r}, which no input, weight or node defines")
        value = self._outer.read(key, reader)
        if value.constant is not None:
            return value
        self._captured[value] = None
        return self.placeholder(value)

    def placeholder(self, outer: Value) -> Value:
        if outer not in self._placeholders:
            self._placeholders[outer] = Value(outer.name, outer.type)
        return self._placeholders[outer]


class _Assembler:
    def __init__(self) -> None:
        self._size = 0

    def graph(self, draft: GraphDraft, scope: _Scope) -> Graph:
        self._count(len(draft.nodes))
        if scope.depth > MAX_DEPTH:
            raise LoadError(TOO_DEEP)

        def variable(key: Key | None, definer: object) -> Value:
            if key is None:
                return Value()
            return scope.define(key, Value(str(key), draft.types.get(key)), definer)

        inputs = [variable(key, "an input") for key in draft.inputs]
        constants = [
            scope.define(key, Value.of(array, str(key)), "a weight")
            for key, array in draft.constants
        ]
        # Every result is defined before any is read, since files list nodes in any order.
        results = [[variable(key, node) for key in _trimmed(node.outputs)] for node in draft.nodes]
        nodes = [self._node(*pair, scope) for pair in zip(draft.nodes, results, strict=True)]
        outputs = [scope.read(key, "an output") for key in draft.outputs]
        return Graph(inputs, outputs, _in_dependency_order(nodes), constants, name=draft.name)

    def _node(self, draft: NodeDraft, outputs: list[Value], scope: _Scope) -> Node:
        inputs = [None if key is None else scope.read(key, draft) for key in _trimmed(draft.inputs)]
        captured: dict[Value, None] = {}
        scopes = {
            name: _Scope(scope, captured)
            for name, attribute in draft.attributes.items()
            if isinstance(attribute, GraphDraft)
        }
        subgraphs = {name: self.graph(draft.attributes[name], s) for name, s in scopes.items()}
        for name, subgraph in subgraphs.items():
            self._count(len(captured))
            subgraph.captures = [scopes[name].placeholder(value) for value in captured]
        return Node(
            draft.op_type,
            inputs,
            outputs,
            draft.attributes | subgraphs,
            draft.version,
            draft.domain,
            draft.name,
            list(captured),
        )

    def _count(self, items: int) -> None:
        self._size += items
        if self._size > MAX_NODES:
            raise LoadError(TOO_LARGE)


def _in_dependency_order(nodes: Iterable[Node]) -> list[Node]:
    """Nodes that are in order already keep their order."""
    placed: dict[Node, None] = {}
    for root in nodes:
        path = {root: iter(root.operands)}
        while path:
            node, operands = next(reversed(path.items()))
            for value in operands:
                producer = value.producer
                if producer is None or producer in placed:
                    continue
                if producer in path:
                    raise LoadError(f"{node} is in a cycle: it depends on its own output")
                path[producer] = iter(producer.operands)
                break
            else:
                path.popitem()
                placed[node] = None
    return list(placed)


def _trimmed(keys: list[Key | None]) -> list[Key | None]:
    end = len(keys)
    while end and keys[end - 1] is None:
        end -= 1
    return keys[:end]


def _name(key: Key | None) -> str:
    return "" if key is None else str(key)
