"""Patterns that read like the graph: `ops.Add(ops.MatMul(x, weight), bias)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tenserve_engine.ir import Node, Value
from tenserve_engine.ops.registry import FUSED, MICROSOFT, ML

_COMMUTATIVE = {("", "Add"), ("", "Mul")}

Kind: TypeAlias = tuple[str, str]
"""An operator's domain and name."""
Bindings: TypeAlias = dict["Pattern", Value]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Matches the first output of a node whose first inputs match `operands`.

    With no kinds it matches any value, or any of its `choices`. One pattern used twice matches
    one value. A rule receives the values of the patterns that have names.
    """

    kinds: frozenset[Kind] = frozenset()
    operands: tuple[Pattern, ...] = ()
    choices: tuple[Pattern, ...] = ()
    name: str = ""

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(choices=(self, other))

    def named(self, name: str) -> Pattern:
        return Pattern(choices=(self,), name=name)

    def root_kinds(self) -> frozenset[Kind]:
        return self.kinds.union(*(choice.root_kinds() for choice in self.choices))

    def matches(self, value: Value | None, bound: Bindings) -> Iterator[Bindings]:
        if value is None:
            return
        if self in bound:
            if bound[self] is value:
                yield bound
            return
        bound, node = bound | {self: value}, value.producer
        if self.choices:
            for choice in self.choices:
                yield from choice.matches(value, bound)
        elif not self.kinds:
            yield bound
        elif node and self._describes(node) and node.outputs[0] is value:
            yield from _match_all(self.operands, node.inputs, bound)
            if kind_of(node) in _COMMUTATIVE:
                yield from _match_all(self.operands, node.inputs[::-1], bound)

    def _describes(self, node: Node) -> bool:
        return kind_of(node) in self.kinds and len(node.inputs) >= len(self.operands)


def _match_all(
    patterns: tuple[Pattern, ...], values: list[Value | None], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in patterns[0].matches(values[0], bound):
        yield from _match_all(patterns[1:], values[1:], extended)


def kind_of(node: Node) -> Kind:
    return node.domain, node.op_type


class _Domain:
    """Makes patterns for the operators of one domain, by attribute: `ops.Add(x, y)`."""

    def __init__(self, domain: str) -> None:
        self._domain = domain

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        return self.any_of(name)

    def any_of(self, *names: str) -> Callable[..., Pattern]:
        kinds = frozenset((self._domain, name) for name in names)
        return lambda *operands: Pattern(kinds, operands)


ops, fused, microsoft, ml = _Domain(""), _Domain(FUSED), _Domain(MICROSOFT), _Domain(ML)
