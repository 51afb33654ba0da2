"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenserve_engine.ir.dims import Shape
from tenserve_engine.ir.types import Array, DType, TensorType, ValueType


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """An edge of the graph. Values compare by identity; a name is only a label."""

    name: str = ""
    type: ValueType | None = None
    constant: Array | None = None
    """A weight: read-only, and often an unaligned view of the mapped file."""
    producer: Node | None = None
    elements: Array | None = None
    """A small tensor's contents as analysis found them; of dtype object if any is symbolic."""

    @classmethod
    def of(cls, array: Array, name: str = "") -> Value:
        """A constant."""
        view = array.view()
        view.flags.writeable = False
        return cls(name, TensorType(view.dtype, view.shape), view)

    @property
    def contents(self) -> Array | None:
        """Its elements, if they are known before a run."""
        return self.elements if self.constant is None else self.constant

    @property
    def dtype(self) -> DType | None:
        return self.type.dtype if isinstance(self.type, TensorType) else None

    @property
    def shape(self) -> Shape | None:
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.type})"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operator, with the meaning that it has in opset `version` of `domain`.

    A skipped input is None and a skipped output is a nameless value; neither list ends with
    skipped entries. Attributes are int, float, str, read-only arrays, graphs, types, or tuples
    of those, and hold only what the file says: defaults belong to the operator.
    """

    op_type: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    domain: str = ""
    name: str = ""
    captures: list[Value] = field(default_factory=list)
    """Outer values that subgraphs read. Each subgraph has a placeholder for each, in order."""
    origins: tuple[Node, ...] = ()
    """In a copied or rewritten graph, the nodes of the file that this one stands for."""
    declined_fusions: tuple[str, ...] = ()
    """In a rewritten graph, why each fusion that nearly applied here did not."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    def input(self, position: int) -> Value | None:
        """The input at this position, or None if it is skipped."""
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        """Every value that must exist before the node runs."""
        return [value for value in self.inputs if value is not None] + self.captures

    @property
    def subgraphs(self) -> dict[str, Graph]:
        if Graph not in map(type, self.attributes.values()):  # Asked of every node, many times.
            return {}
        return {name: a for name, a in self.attributes.items() if isinstance(a, Graph)}

    def __repr__(self) -> str:
        """How errors name the node."""
        node = self.origins[0] if self.origins else self
        product = next((value.name for value in node.outputs if value.name), "")
        if node.name or not product:
            return f"node {node.name!r} ({node.op_type})"
        return f"the {node.op_type} node that produces {product!r}"


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """A closed graph: its nodes, in dependency order, read only its own values.

    A subgraph reaches outer values through `captures`, except for outer constants, which it
    reads directly. An output may be an input, a capture or a constant, and may repeat.
    """

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    constants: list[Value] = field(default_factory=list)
    """The constants that the file declares here, used or not. Passes do not keep this list."""
    captures: list[Value] = field(default_factory=list)
    name: str = ""

    def values(self) -> Iterator[Value]:
        """The values that this graph defines, without those of its subgraphs."""
        yield from self.inputs
        yield from self.constants
        for node in self.nodes:
            yield from node.outputs

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes and those of its subgraphs at any depth."""
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if type(attribute) is Graph:
                    yield from attribute.all_nodes()

    def arrays(self) -> Iterator[Array]:
        """Its constants and its nodes' tensor attributes, with those of its subgraphs."""
        yield from (value.constant for value in self.constants if value.constant is not None)
        for node in self.nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, Graph):
                    yield from attribute.arrays()
                elif isinstance(attribute, np.ndarray):
                    yield attribute

    def unlink(self) -> None:
        """Break the cycles between nodes and values, so that a finished graph is freed at once."""
        for node in self.all_nodes():
            for value in node.outputs:
                value.producer = None

    def nodes_needed_for(self, wanted: Iterable[Value], given: Iterable[Value] = ()) -> list[Node]:
        known = set(given)
        needed = set(wanted) - known
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(value for value in node.operands if value not in known)
        return nodes[::-1]

    def copy(self) -> Graph:
        """A copy with all its nodes, used or not, in the same order. Weights are shared."""
        return self._copy(self.inputs, self.outputs, self.nodes)

    def extract(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """A copy of just the part that leads from `inputs`, which may be any values."""
        return self._copy(inputs, outputs, self.nodes_needed_for(outputs, inputs))

    def _copy(self, inputs: Sequence[Value], outputs: Sequence[Value], nodes: list[Node]) -> Graph:
        twins = {value: Value(value.name, value.type) for value in inputs}
        twins |= {v: Value(v.name, v.type, elements=v.elements) for v in self.captures}

        def twin(value: Value) -> Value:
            return value if value.constant is not None and value not in twins else twins[value]

        copies = []
        for node in nodes:
            copy = Node(
                node.op_type,
                [None if value is None else twin(value) for value in node.inputs],
                [Value(value.name, value.type, elements=value.elements) for value in node.outputs],
                node.attributes | {name: graph.copy() for name, graph in node.subgraphs.items()},
                node.version,
                node.domain,
                node.name,
                [twin(value) for value in node.captures],
                node.origins or (node,),
                node.declined_fusions,
            )
            copies.append(copy)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                twins.setdefault(old, new)
        return Graph(
            [twins[value] for value in inputs],
            [twin(value) for value in outputs],
            copies,
            list(self.constants),
            [twins[value] for value in self.captures],
            self.name,
        )
