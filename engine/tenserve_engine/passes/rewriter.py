"""Applies rules to a graph. Only this module edits a graph's links."""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tenserve_engine.analysis.shapes import infer_node
from tenserve_engine.decline import Decline
from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ops import Registry
from tenserve_engine.ops.registry import FUSED, NEWEST
from tenserve_engine.passes.attempts import attempt
from tenserve_engine.passes.patterns import Kind, Pattern, kind_of
from tenserve_engine.passes.queries import input_of, listed, producer_of

Replacement: TypeAlias = Value | Sequence[Value | None] | Decline | None
"""What takes the place of a node's outputs; unread ones need nothing.

A rule answers `Decline` for a near miss that a user would want explained, and None for a node
that is simply not what it looks for.
"""


@dataclass(frozen=True)
class Rule:
    """A rewrite: `apply` gives the replacement for the editor's root node."""

    kinds: frozenset[Kind] | None
    """The operators that it applies to; None for all."""
    apply: Callable[[Editor], Replacement]


def rule(build: Callable[..., Pattern]) -> Callable[[Callable[..., Replacement]], Rule]:
    """Declare a rule: a function of the editor and of the pattern's named values.

    `build` gets a pattern that matches anything for each of its parameters. The rule is tried on
    each way of matching in which nothing outside the match reads a value from inside it.
    """
    pattern = build(*(Pattern(name=name) for name in inspect.signature(build).parameters))

    def declare(function: Callable[..., Replacement]) -> Rule:
        def apply(edit: Editor) -> Replacement:
            declined = None
            for values in edit.match(pattern, edit.result):
                replacement = edit.attempt(function, **values)
                if isinstance(replacement, Decline):
                    declined = replacement
                elif replacement is not None:
                    return replacement
            return declined

        return Rule(pattern.root_kinds(), apply)

    return declare


class Editor:
    """One sweep over one graph, in order. Nodes that a rule adds are swept next."""

    root: Node
    """The node that a rule is asked about."""

    def __init__(self, graph: Graph, operators: Registry) -> None:
        self.graph, self.operators = graph, operators
        self._exit = Node("", list(graph.outputs), [])
        self._readers: defaultdict[Value, dict[Node, list[int]]] = defaultdict(dict)
        """The nodes that read each value, and where among their inputs and then captures."""
        self._live: set[Node] = set()
        self._added: list[Node] = []
        self._discarded: list[Node] = []
        for node in (*graph.nodes_needed_for(graph.outputs), self._exit):
            self._link(node)

    @property
    def result(self) -> Value:
        """The root's first output."""
        return self.root.outputs[0]

    def readers(self, value: Value) -> int:
        """How many nodes read it; being an output of the graph counts as one."""
        return len(self._readers.get(value, ()))

    def exists(self, value: Value) -> bool:
        return value.producer is None or value.producer in self._live

    def attributes(self, value: Value) -> dict[str, Any]:
        """The attributes of the node that produces `value`, with defaults."""
        node = producer_of(value)
        return self.operators[node].defaults | node.attributes

    def axes(self, value: Value) -> list[int] | None:
        """The axes that its producer names, in an attribute or an input; None if they may vary."""
        return list(self.attributes(value).get("axes", ())) or listed(input_of(value, 1))

    def match(self, pattern: Pattern, value: Value) -> Iterator[dict[str, Value]]:
        for bound in pattern.matches(value, {}):
            inner = {v.producer for p, v in bound.items() if p.kinds and v.producer}
            hidden = (v for node in inner if node is not value.producer for v in node.outputs)
            if all(self._readers[v].keys() <= inner for v in hidden):
                yield {p.name: v for p, v in bound.items() if p.name}

    def peel(self, pattern: Pattern, value: Value) -> Iterator[dict[str, Value]]:
        """Match further up from a value, if its one reader is about to be replaced."""
        if self.readers(value) == 1:
            yield from self.match(pattern, value)

    def add(self, op_type: str, /, *inputs: Value | None, **attributes: Any) -> Value:
        """The output of a new node of the standard's newest opset."""
        return self.add_node(op_type, "", NEWEST, inputs, attributes)[0]

    def fuse(self, op_type: str, /, *inputs: Value | None, **attributes: Any) -> Value:
        return self.add_node(op_type, FUSED, 1, inputs, attributes)[0]

    def add_node(
        self,
        op_type: str,
        domain: str,
        version: int,
        inputs: Sequence[Value | None],
        attributes: dict[str, Any],
        outputs: int = 1,
    ) -> list[Value]:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        node = Node(op_type, given, [Value() for _ in range(outputs)], attributes, version, domain)
        node.origins = self.root.origins
        infer_node(node, self.operators)
        self._added.append(node)
        return node.outputs

    def move(self, node: Node, inputs: Sequence[Value | None]) -> Value:
        """The output of a copy of `node` on other inputs, which answers for the same origins."""
        (output,) = self.add_node(node.op_type, node.domain, node.version, inputs, node.attributes)
        copy = producer_of(output)
        copy.origins, copy.declined_fusions = node.origins, node.declined_fusions
        return output

    def inline(self, subgraph: Graph) -> list[Value]:
        """Add the nodes of one of the root's subgraphs that has no inputs."""
        outer = dict(zip(subgraph.captures, self.root.captures, strict=True))
        for node in subgraph.nodes:
            _substitute(node, outer)
        self._added += subgraph.nodes
        return [outer.get(value, value) for value in subgraph.outputs]

    def attempt(self, function: Callable[..., Replacement], /, **values: Value) -> Replacement:
        """Apply a rule's function to the root. One that fails declines the node."""
        if self._added:
            self._forget_added()
        return attempt(partial(function, self, **values), self.root, self.operators)

    def sweep(self, rules: Sequence[Rule], *, infers: bool = False) -> None:
        """Offer each node to the rules.

        With `infers`, types are inferred again on the way; without, replacements inherit them.
        """
        pending, kept = deque(self.graph.nodes), []
        by_kind: dict[Kind, list[Rule]] = {}
        while pending:
            self.root = node = pending.popleft()
            if node not in self._live:
                continue
            if infers:
                infer_node(node, self.operators)
            if (kind := kind_of(node)) not in by_kind:
                by_kind[kind] = [r for r in rules if r.kinds is None or kind in r.kinds]
            if by_kind[kind] and self._apply_first(by_kind[kind]):
                pending.extendleft(reversed(self._added))
            else:
                kept.append(node)
            self._forget_added()
        self.graph.nodes = [node for node in kept if node in self._live]
        self.graph.outputs = self._exit.operands
        for node in self._discarded:
            for value in node.outputs:
                if value.producer is node:
                    value.producer = None

    def _apply_first(self, rules: Sequence[Rule]) -> bool:
        """Replace the root by the first rule that applies, or note why near misses did not."""
        reasons = []
        for candidate in rules:
            replacement = self.attempt(candidate.apply)
            if isinstance(replacement, Decline):
                reasons.append(replacement.reason)
            elif replacement is not None and self._replace(replacement):
                return True
        if reasons:
            self.root.declined_fusions = tuple(
                dict.fromkeys([*self.root.declined_fusions, *reasons])
            )
        return False

    def _forget_added(self) -> None:
        for node in self._added:
            if node not in self._live:
                self._discard(node)
        self._added.clear()

    def _replace(self, replacement: Value | Sequence[Value | None]) -> bool:
        root, added = self.root, set(self._added)
        given = [replacement] if isinstance(replacement, Value) else replacement
        changes = {old: new for old, new in zip(root.outputs, given, strict=False) if new}
        if any(self.readers(old) and old not in changes for old in root.outputs):
            return False
        for node in self._added:
            self._link(node)
        for old, new in changes.items():
            if new.producer in added:
                new.name = old.name
                if old.shape is not None:
                    new.type = old.type
            self._redirect(old, new)
        self._remove_unread([root, *self._added])
        return True

    def _inherit(self, removed: list[Node]) -> None:
        """Give the last new node the origins of the removed ones, except of shape arithmetic."""
        moved = {node.origins for node in self._added} - {self.root.origins}
        work = [n for n in reversed(removed) if n is self.root or n.outputs[0].elements is None]
        work = [n for n in work if n.origins not in moved or n.origins == self._added[-1].origins]
        origins = (origin for node in work for origin in node.origins)
        reasons = (reason for node in work for reason in node.declined_fusions)
        self._added[-1].origins = tuple(dict.fromkeys(origins))
        self._added[-1].declined_fusions = tuple(dict.fromkeys(reasons))

    def _link(self, node: Node) -> None:
        self._live.add(node)
        for position, value in enumerate((*node.inputs, *node.captures)):
            if value is not None:
                self._readers[value].setdefault(node, []).append(position)

    def _redirect(self, old: Value, new: Value) -> None:
        for reader, positions in self._readers.pop(old, {}).items():
            self._readers[new].setdefault(reader, []).extend(positions)
            for position in positions:
                if position < len(reader.inputs):
                    reader.inputs[position] = new
                else:
                    reader.captures[position - len(reader.inputs)] = new

    def _remove_unread(self, candidates: list[Node]) -> None:
        removed, queue = [], deque(candidates)
        while queue:
            node = queue.popleft()
            if node not in self._live or any(map(self.readers, node.outputs)):
                continue
            self._live.remove(node)
            removed.append(node)
            for value in dict.fromkeys(node.operands):
                del self._readers[value][node]
                if not self._readers[value]:
                    del self._readers[value]
                    if value.producer:
                        queue.append(value.producer)
        if self._added and not self.root.subgraphs:
            self._inherit(removed)
        for node in removed:
            self._discard(node)

    def _discard(self, node: Node) -> None:
        """Free a node's weights now. Its cycle with its outputs is cut when the sweep ends."""
        node.inputs, node.captures, node.attributes = [], [], {}
        self._discarded.append(node)


def _substitute(node: Node, changes: dict[Value, Value]) -> None:
    node.inputs = [value and changes.get(value, value) for value in node.inputs]
    node.captures = [changes.get(value, value) for value in node.captures]


def settle_captures(node: Node) -> None:
    """Let a node's subgraphs read outer constants directly, and drop what none of them reads."""
    graphs = node.subgraphs.values()
    read = set()
    for graph in graphs:
        pairs = zip(graph.captures, node.captures, strict=True)
        constants = {inner: outer for inner, outer in pairs if outer.constant is not None}
        graph.outputs = [constants.get(value, value) for value in graph.outputs]
        read.update(graph.outputs)
        for inner in graph.nodes:
            _substitute(inner, constants)
            read.update(inner.operands)
    kept = [i for i in range(len(node.captures)) if any(g.captures[i] in read for g in graphs)]
    node.captures = [node.captures[index] for index in kept]
    for graph in graphs:
        graph.captures = [graph.captures[index] for index in kept]
