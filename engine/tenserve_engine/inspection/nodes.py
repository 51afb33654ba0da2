"""Node info: what a file's operators, values and constants are, and what became of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args, overload

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Graph, Node, TensorType, Value, ValueType, dtypes
from tenserve_engine.runtime.steps import Step
from tenserve_engine.signature.catalog import Catalog
from tenserve_engine.signature.specs import ValueSpec, completed, spec_of, unrefuted

Kind: TypeAlias = Literal["operator", "value", "constant"]
Fate: TypeAlias = Literal["runs", "fused", "folded", "unused"]

# Longer lists are weights, as in linear models and tree ensembles.
_MAX_LISTED_ITEMS = 16


@dataclass(frozen=True, slots=True)
class NodeLink:
    """A neighbour, with enough to label it."""

    id: int
    kind: Kind
    name: str
    summary: str
    """An operator's type, or a value's type and shape."""


@dataclass(frozen=True, slots=True)
class Fusion:
    """One step of a run, and the operators of the file that it stands for."""

    op_type: str
    nodes: tuple[NodeLink, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeInfo:
    """An operator, a value or a constant. Fields that do not apply to its kind are empty."""

    id: int
    kind: Kind
    name: str
    parent: NodeLink | None = None
    """The operator whose subgraph this is in."""
    subgraph: str = ""
    """The parent's attribute that holds the subgraph, such as `then_branch`."""

    op_type: str = ""
    domain: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """As the file gives them, except that tensors, graphs and long lists are summarised."""
    inputs: tuple[NodeLink | None, ...] = ()
    """None is an optional input that was left out."""
    outputs: tuple[NodeLink, ...] = ()
    fate: Fate | None = None
    """What an ordinary run does with the operator."""
    fused_into: Fusion | None = None
    kernel: str | None = None
    """The compiled kernel that runs the operator's step, if one does."""
    no_kernel_reason: str | None = None
    """Why none does, for an operator that runs or is fused."""
    declined_fusions: tuple[str, ...] = ()
    """Why each fusion that nearly applied to its step did not."""

    spec: ValueSpec | None = None
    role: Literal["input", "output"] | None = None
    """Set if the value is an input or an output of its graph."""
    producer: NodeLink | None = None
    consumers: tuple[NodeLink, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The fields of its kind, in JSON's types."""
        keys = ["id", "kind", "name", "parent", "subgraph"]
        if self.spec is None:
            keys += ["op_type", "domain", "attributes", "inputs", "outputs", "fate", "fused_into"]
            keys += ["kernel", "no_kernel_reason", "declined_fusions"]
            return {key: _plain(getattr(self, key)) for key in keys}
        keys += ["role", "producer", "consumers"]
        sizes = {"size": self.spec.size, "bytes": self.spec.nbytes}
        return self.spec.to_json() | sizes | {key: _plain(getattr(self, key)) for key in keys}


class Nodes(Sequence[NodeInfo]):
    """A model's nodes. In `Model.nodes` a node's index is its id, which is stable for a file."""

    def __init__(self, reporter: "Reporter", ids: Sequence[int] | None = None) -> None:
        self._reporter = reporter
        self._ids = range(len(reporter.catalog.entries)) if ids is None else ids

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> NodeInfo: ...
    @overload
    def __getitem__(self, index: slice) -> "Nodes": ...
    def __getitem__(self, index: int | slice) -> "NodeInfo | Nodes":
        if isinstance(index, slice):
            return Nodes(self._reporter, self._ids[index])
        return self._reporter.info(self._ids[index])

    def __repr__(self) -> str:
        return f"<{len(self)} nodes>"

    def find(
        self,
        *,
        kind: str | None = None,
        op: str | None = None,
        name: str | None = None,
        search: str | None = None,
        parent: int | None = None,
        subgraph: str | None = None,
    ) -> "Nodes":
        """The nodes that pass every filter given. Case is ignored.

        `name` is part of a name, and `search` is part of a name or of an operator's type. `parent`
        is the id of the operator that holds the nodes, and `subgraph` the attribute that does.
        """
        if kind and kind.casefold() not in get_args(Kind):
            raise InputError(f"kind must be operator, value or constant, but got {kind!r}")
        kind, op, name, search, subgraph = (
            (text or "").casefold() for text in (kind, op, name, search, subgraph)
        )
        catalog = self._reporter.catalog

        def matches(entry: Node | Value) -> bool:
            op_type = entry.op_type.casefold() if isinstance(entry, Node) else ""
            own_name, scope = entry.name.casefold(), catalog.scopes[entry]
            return (
                (not kind or _kind_of(entry) == kind)
                and (not op or op_type == op)
                and name in own_name
                and (search in own_name or search in op_type)
                and (parent is None or (scope.owner and catalog.id_of(scope.owner)) == parent)
                and (not subgraph or scope.attribute.casefold() == subgraph)
            )

        return Nodes(self._reporter, [i for i in self._ids if matches(catalog.entries[i])])


class Reporter:
    """Builds the info of one node at a time."""

    def __init__(self, catalog: Catalog, planned_steps: Callable[[], Iterable[Step]]) -> None:
        self.catalog = catalog
        self._planned_steps = planned_steps

    def info(self, index: int) -> NodeInfo:
        entry = self.catalog.entries[index]
        scope = self.catalog.scopes[entry]
        info = NodeInfo(
            id=index,
            kind=_kind_of(entry),
            name=entry.name,
            parent=self._link_if_any(scope.owner),
            subgraph=scope.attribute,
        )
        if isinstance(entry, Node):
            return self._with_operator(info, entry)
        return self._with_value(info, entry, scope.graph)

    def _with_operator(self, info: NodeInfo, node: Node) -> NodeInfo:
        fate: Fate = "folded" if node in self._used else "unused"
        fusion = None
        if step := self._steps.get(node):
            fate = "runs"
            if len(step.node.origins) > 1 or step.node.op_type != node.op_type:
                members = sorted(set(step.node.origins), key=self.catalog.id_of)
                fate, fusion = "fused", Fusion(step.node.op_type, tuple(map(self._link, members)))
            info = replace(
                info,
                kernel=step.kernel,
                no_kernel_reason=step.no_kernel_reason,
                declined_fusions=step.node.declined_fusions,
            )
        return replace(
            info,
            op_type=node.op_type,
            domain=node.domain,
            attributes={name: _summarised(item) for name, item in node.attributes.items()},
            inputs=tuple(map(self._link_if_any, node.inputs)),
            outputs=tuple(map(self._link, node.outputs)),
            fate=fate,
            fused_into=fusion,
        )

    def _with_value(self, info: NodeInfo, value: Value, graph: Graph) -> NodeInfo:
        is_input = value.producer is None and value.constant is None
        return replace(
            info,
            spec=self._spec(value),
            role="input" if is_input else "output" if value in graph.outputs else None,
            producer=self._link_if_any(value.producer),
            consumers=tuple(map(self._link, self.catalog.consumers(value))),
        )

    def _link_if_any(self, entry: Node | Value | None) -> NodeLink | None:
        return None if entry is None else self._link(entry)

    def _link(self, entry: Node | Value) -> NodeLink:
        summary = entry.op_type if isinstance(entry, Node) else str(self._spec(entry))
        return NodeLink(self.catalog.id_of(entry), _kind_of(entry), entry.name, summary)

    def _spec(self, value: Value) -> ValueSpec:
        inferred, declared = self.catalog.type_of(value), spec_of(value.name, value.type)
        return completed(spec_of(value.name, inferred), unrefuted(declared, inferred))

    @cached_property
    def _steps(self) -> dict[Node, Step]:
        """Where an operator went into several steps, the one that stands for the most."""
        steps = sorted(self._planned_steps(), key=lambda step: len(step.node.origins))
        return {origin: step for step in steps for origin in step.node.origins}

    @cached_property
    def _used(self) -> set[Node]:
        graph = self.catalog.graph
        nodes = graph.nodes_needed_for(graph.outputs)
        for node in nodes:
            for subgraph in node.subgraphs.values():
                nodes.extend(subgraph.nodes_needed_for(subgraph.outputs))
        return set(nodes)


def _kind_of(entry: Node | Value) -> Kind:
    if isinstance(entry, Node):
        return "operator"
    return "value" if entry.constant is None else "constant"


def _summarised(attribute: Any) -> Any:
    if isinstance(attribute, Graph):
        return f"<graph of {len(attribute.nodes)} operators>"
    if isinstance(attribute, np.ndarray):
        return f"<tensor {spec_of('', TensorType(attribute.dtype, attribute.shape))}>"
    if isinstance(attribute, bytes):
        return f"<{len(attribute)} bytes>"
    if isinstance(attribute, ValueType):
        return f"<type {spec_of('', attribute)}>"
    if isinstance(attribute, tuple):
        if len(attribute) > _MAX_LISTED_ITEMS:
            return f"<list of {len(attribute)} {type(attribute[0]).__name__}>"
        return tuple(map(_summarised, attribute))
    if isinstance(attribute, float):
        # Files hold float32, whose shortest spelling is the one that its author wrote.
        return float(str(dtypes.FLOAT32.type(attribute)))
    return attribute


def _plain(item: Any) -> Any:
    if isinstance(item, NodeLink | Fusion):
        return {name: _plain(getattr(item, name)) for name in item.__slots__}
    if isinstance(item, Mapping):
        return {key: _plain(entry) for key, entry in item.items()}
    if isinstance(item, tuple):
        return [_plain(entry) for entry in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item
