"""Replaces calls of model-local functions with their bodies."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from onnx import FunctionProto

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import MAX_DEPTH, TOO_DEEP, GraphDraft, Key, NodeDraft
from tenserve_engine.formats.onnx.graphs import (
    GraphDecoder,
    Reference,
    domain_of,
    opsets_of,
    with_overload,
)
from tenserve_engine.formats.onnx.text import text

MAX_CALL_DEPTH = 50
MAX_EXPANSION = 1_000_000
"""Nodes, inputs, outputs and attributes that inlining may add."""

_CALLS_TOO_DEEP = f"functions are nested more than {MAX_CALL_DEPTH} deep"


def inline_functions(
    graph: GraphDraft, functions: Iterable[FunctionProto], decoder: GraphDecoder
) -> GraphDraft:
    return _Inliner(_Library(functions, decoder)).graph(graph, _Call(), depth=0)


@dataclass(frozen=True, slots=True)
class _Function:
    body: GraphDraft
    defaults: dict[str, Any]
    parameters: set[str]


class _Library:
    """The model's functions, decoded when first called, and the sizes that they expand to."""

    def __init__(self, functions: Iterable[FunctionProto], decoder: GraphDecoder) -> None:
        self.decoder = decoder
        self._messages: dict[tuple[str, str], FunctionProto] = {}
        self._functions: dict[tuple[str, str], _Function] = {}
        self._sizes: dict[GraphDraft, int] = {}
        for function in functions:
            name = with_overload(function.name, function.overload)
            known = self._messages.setdefault((domain_of(function.domain), name), function)
            if known is not function and known != function:
                raise LoadError(f"the function {name!r} is defined twice")

    def called_by(self, node: NodeDraft) -> _Function | None:
        identity = node.domain, node.op_type
        if identity in self._messages and identity not in self._functions:
            self._functions[identity] = self._decode(self._messages[identity])
        return self._functions.get(identity)

    def size_of_call(self, node: NodeDraft, path: tuple[GraphDraft, ...] = ()) -> int:
        function = self.called_by(node)
        if function is None:
            return 0
        if function.body in path:
            raise LoadError(f"the function {node.op_type!r} calls itself")
        defaults = self._size_of_attributes(function.defaults, (*path, function.body))
        return self.size(function.body, path) + defaults

    def size(self, graph: GraphDraft, path: tuple[GraphDraft, ...] = ()) -> int:
        if len(path) > MAX_CALL_DEPTH + MAX_DEPTH:
            raise LoadError(_CALLS_TOO_DEEP)
        if graph not in self._sizes:
            path = (*path, graph)
            size = 1 + len(graph.inputs + graph.outputs) + len(graph.constants) + len(graph.types)
            for node in graph.nodes:
                size += 1 + len(node.inputs) + len(node.outputs) + self.size_of_call(node, path)
                size += self._size_of_attributes(node.attributes, path)
            self._sizes[graph] = size
        return self._sizes[graph]

    def _size_of_attributes(self, attributes: dict[str, Any], path: tuple[GraphDraft, ...]) -> int:
        values = attributes.values()
        return sum(self.size(v, path) if isinstance(v, GraphDraft) else 1 for v in values)

    def _decode(self, message: FunctionProto) -> _Function:
        opsets = {**self.decoder.opsets, **opsets_of(message.opset_import)}
        decoder = replace(self.decoder, opsets=opsets)
        body = GraphDraft(
            [text(name) for name in message.input],
            [text(name) for name in message.output],
            [decoder.node(node) for node in message.node],
        )
        defaults = decoder.attributes(message.attribute_proto)
        return _Function(body, defaults, {*map(text, message.attribute), *defaults})


class _Local(NamedTuple):
    """A name inside one call."""

    call: str
    name: Key

    def __str__(self) -> str:
        return f"{self.call}/{str(self.name)[-200:]}"


@dataclass(frozen=True, slots=True)
class _Call:
    """What names and attribute references mean in one call or, at level 0, outside any."""

    level: int = 0
    label: str = ""
    arguments: Mapping[Key, Key | None] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def key(self, name: Key | None) -> Key | None:
        if name is None or self.level == 0:
            return name
        return self.arguments.get(name, _Local(self.label, name))

    def inside(self, graph: GraphDraft) -> "_Call":
        """A subgraph's own names hide the function's arguments."""
        own = {*graph.inputs, *(key for key, _ in graph.constants)}
        own.update(key for node in graph.nodes for key in node.outputs)
        return replace(self, arguments={k: v for k, v in self.arguments.items() if k not in own})


class _Inliner:
    def __init__(self, library: _Library) -> None:
        self._library = library
        self._calls = self._expansion = 0

    def graph(self, graph: GraphDraft, call: _Call, depth: int) -> GraphDraft:
        if depth > MAX_DEPTH:
            raise LoadError(TOO_DEEP)
        call = call.inside(graph) if call.arguments else call
        return GraphDraft(
            [call.key(name) for name in graph.inputs],
            [call.key(name) for name in graph.outputs],
            list(self._nodes(graph.nodes, call, depth)),
            [(call.key(name), array) for name, array in graph.constants],
            {call.key(name): declared for name, declared in graph.types.items()},
            graph.name,
        )

    def _nodes(self, nodes: list[NodeDraft], call: _Call, depth: int) -> Iterator[NodeDraft]:
        for node in nodes:
            if call.level:
                node = replace(
                    node,
                    inputs=[call.key(name) for name in node.inputs],
                    outputs=[call.key(name) for name in node.outputs],
                    name=node.name and str(_Local(call.label, node.name)),
                )
            else:
                self._spend(self._library.size_of_call(node))
            node.attributes = dict(self._attributes(node, call, depth))
            function = self._library.called_by(node)
            if function is None:
                yield node
            else:
                yield from self._expand(node, function, call.level + 1, depth)

    def _attributes(self, node: NodeDraft, call: _Call, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in node.attributes.items():
            if isinstance(value, GraphDraft):
                yield name, self.graph(value, call, depth + 1)
            elif not isinstance(value, Reference):
                yield name, value
            elif call.level == 0:
                raise LoadError(f"{node} refers to the attribute {value.name!r} outside a function")
            elif value.name in call.attributes:
                passed = call.attributes[value.name]
                if isinstance(passed, GraphDraft):
                    self._spend(self._library.size(passed))
                yield name, passed

    def _expand(
        self, node: NodeDraft, function: _Function, level: int, depth: int
    ) -> Iterator[NodeDraft]:
        if level > MAX_CALL_DEPTH:
            raise LoadError(_CALLS_TOO_DEEP)
        _check_call(node, function)
        body = function.body
        arguments: dict[Key, Key | None] = dict.fromkeys(body.inputs)
        arguments.update(zip(body.inputs, node.inputs, strict=False))
        results = [pair for pair in zip(body.outputs, node.outputs, strict=False) if pair[1]]
        for formal, actual in results:
            arguments.setdefault(formal, actual)
        self._calls += 1
        call = _Call(level, f"{node.op_type[:100]}#{self._calls}", arguments)
        defaults = self._attributes(replace(node, attributes=function.defaults), call, depth)
        call = replace(call, attributes=dict(defaults) | node.attributes)
        yield from self._nodes(body.nodes, call, depth)
        for formal, actual in results:
            if arguments[formal] != actual:  # The function returns an input, or one value twice.
                version = self._library.decoder.opsets.get("", 1)
                yield NodeDraft("Identity", [arguments[formal]], [actual], version=version)

    def _spend(self, size: int) -> None:
        self._expansion += size
        if self._expansion > MAX_EXPANSION:
            raise LoadError(
                f"functions expand to more than {MAX_EXPANSION:,} "
                "nodes, inputs, outputs and attributes"
            )


def _check_call(node: NodeDraft, function: _Function) -> None:
    for role, given, formal in (
        ("inputs", node.inputs, function.body.inputs),
        ("outputs", node.outputs, function.body.outputs),
    ):
        if any(given[len(formal) :]):
            raise LoadError(f"{node} has {len(given)} {role}, but its function has {len(formal)}")
    for name in node.attributes:
        if name not in function.parameters:
            raise LoadError(f"{node} has the attribute {name!r}, which its function does not take")
