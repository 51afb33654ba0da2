"""Replaces calls of model-local functions with their bodies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnx import FunctionProto

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import MAX_DEPTH, TOO_DEEP, GraphDraft, Key, NodeDraft
from tenserve_engine.formats.onnx.graphs import GraphDecoder, Reference, domain_of, opsets_of
from tenserve_engine.formats.onnx.text import text

MAX_CALL_DEPTH = 50
MAX_EXPANSION = 1_000_000
"""Nodes, inputs, outputs and attributes that inlining may add."""

_TOO_LARGE = (
    f"functions expand to more than {MAX_EXPANSION:,} nodes, inputs, outputs and attributes"
)


@dataclass(slots=True)
class _Function:
    body: GraphDraft
    defaults: dict[str, Any]
    parameters: set[str]


class _Local(NamedTuple):
    """A name inside one call."""

    call: str
    name: Key

    def __str__(self) -> str:
        return f"{self.call}/{str(self.name)[-200:]}"


@dataclass(frozen=True, slots=True)
class _Call:
    """What the names and attribute references in a function's body mean in one call."""

    label: str
    arguments: Mapping[Key, Key | None]
    attributes: Mapping[str, Any]
    callers: tuple[tuple[str, str], ...]

    def key(self, name: Key | None) -> Key | None:
        if name is None or not self.callers:
            return name
        return self.arguments.get(name, _Local(self.label, name))


def inline_functions(
    graph: GraphDraft, functions: Iterable[FunctionProto], decoder: GraphDecoder
) -> GraphDraft:
    return _Inliner(functions, decoder).graph(graph, _Call("", {}, {}, ()), depth=0)


class _Inliner:
    def __init__(self, functions: Iterable[FunctionProto], decoder: GraphDecoder) -> None:
        self._decoder = decoder
        self._messages: dict[tuple[str, str], FunctionProto] = {}
        self._functions: dict[tuple[str, str], _Function] = {}
        self._calls = self._expansion = 0
        for function in functions:
            name = text(function.name) + (
                f":{text(function.overload)}" if function.overload else ""
            )
            known = self._messages.setdefault((domain_of(function.domain), name), function)
            if known is not function and known != function:
                raise LoadError(f"the function {name!r} is defined twice")

    def graph(self, graph: GraphDraft, call: _Call, depth: int) -> GraphDraft:
        if depth > MAX_DEPTH:
            raise LoadError(TOO_DEEP)
        if call.arguments:
            own = {*graph.inputs, *(key for key, _ in graph.constants)}
            own.update(key for node in graph.nodes for key in node.outputs)
            call = replace(
                call, arguments={k: v for k, v in call.arguments.items() if k not in own}
            )
        if call.callers:
            self._spend(
                len(graph.inputs) + len(graph.outputs) + len(graph.constants) + len(graph.types)
            )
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
            attributes = dict(self._attributes(node, call, depth))
            if call.callers:
                self._spend(1 + len(node.inputs) + len(node.outputs) + len(node.attributes))
                node = NodeDraft(
                    node.op_type,
                    [call.key(name) for name in node.inputs],
                    [call.key(name) for name in node.outputs],
                    attributes,
                    node.version,
                    node.domain,
                    node.name and str(_Local(call.label, node.name)),
                )
            else:
                node.attributes = attributes
            if (node.domain, node.op_type) in self._messages:
                yield from self._expand(node, call.callers, depth)
            else:
                yield node

    def _attributes(self, node: NodeDraft, call: _Call, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in node.attributes.items():
            if isinstance(value, GraphDraft):
                yield name, self.graph(value, call, depth + 1)
            elif not isinstance(value, Reference):
                yield name, value
            elif not call.callers:
                raise LoadError(f"{node} refers to the attribute {value.name!r} outside a function")
            elif value.name in call.attributes:
                yield name, call.attributes[value.name]

    def _expand(
        self, node: NodeDraft, callers: tuple[tuple[str, str], ...], depth: int
    ) -> Iterator[NodeDraft]:
        identity = node.domain, node.op_type
        if identity in callers:
            raise LoadError(f"the function {node.op_type!r} calls itself")
        if len(callers) >= MAX_CALL_DEPTH:
            raise LoadError(f"functions are nested more than {MAX_CALL_DEPTH} deep")
        function = self._function(identity)
        _check_call(node, function)
        body = function.body
        self._calls += 1
        self._spend(len(body.inputs) + len(body.outputs) + len(function.defaults))
        arguments: dict[Key, Key | None] = dict.fromkeys(body.inputs)
        arguments.update(zip(body.inputs, node.inputs, strict=False))
        results = [pair for pair in zip(body.outputs, node.outputs, strict=False) if pair[1]]
        for formal, actual in results:
            arguments.setdefault(formal, actual)
        label = f"{node.op_type[:100]}#{self._calls}"
        call = _Call(label, arguments, {}, (*callers, identity))
        defaults = replace(node, attributes=function.defaults)
        attributes = dict(self._attributes(defaults, call, depth)) | node.attributes
        yield from self._nodes(body.nodes, replace(call, attributes=attributes), depth)
        for formal, actual in results:
            if arguments[formal] != actual:  # The function returns an input, or one value twice.
                version = self._decoder.opsets.get("", 1)
                yield NodeDraft("Identity", [arguments[formal]], [actual], version=version)

    def _function(self, identity: tuple[str, str]) -> _Function:
        if identity not in self._functions:
            message = self._messages[identity]
            opsets = {**self._decoder.opsets, **opsets_of(message.opset_import)}
            decoder = replace(self._decoder, opsets=opsets)
            body = GraphDraft(
                [text(name) for name in message.input],
                [text(name) for name in message.output],
                [decoder.node(node) for node in message.node],
            )
            defaults = decoder.attributes(message.attribute_proto)
            parameters = {*map(text, message.attribute), *defaults}
            self._functions[identity] = _Function(body, defaults, parameters)
        return self._functions[identity]

    def _spend(self, size: int) -> None:
        self._expansion += size
        if self._expansion > MAX_EXPANSION:
            raise LoadError(_TOO_LARGE)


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
