"""Decoded graph tables as drafts, in the ONNX standard's terms but with the file's four types."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import GraphDraft, Key, NodeDraft
from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer.layout import Record, Table
from tenserve_engine.formats.rten.reading.forms import standardize
from tenserve_engine.ir import MAX_RANK, Array, Dim, TensorType, dims

# How many outputs these have is part of their meaning, so a skipped one cannot be left off.
_VARIADIC = frozenset({"If", "Loop", "Split"})


@dataclass(frozen=True, eq=False)
class _Invented:
    """The key of a value that has no name of its own in the file."""

    name: str

    def __str__(self) -> str:
        return self.name


class Drafter:
    """Drafts the graphs of one file, which share a tensor section and the names of dimensions."""

    def __init__(self, tensors: memoryview | None) -> None:
        self._tensors = tensors
        self._symbols: dict[str, Dim] = {}

    def graph(self, graph: Record) -> GraphDraft:
        nodes = _Nodes(graph)
        inputs = nodes.keys_of(graph["inputs"], "the graph's inputs")
        draft = GraphDraft([], list(nodes.keys_of(graph["outputs"], "the graph's outputs")), [])
        for index, record in nodes.of_kind(schema.CONSTANT_NODE).items():
            key = nodes.keys[index]
            draft.constants.append((key, self._array(record, f"constant {str(key)!r}")))
        weights = {key for key, _ in draft.constants}
        draft.inputs = [key for key in inputs if key not in weights]
        for index, value in nodes.of_kind(schema.VALUE_NODE).items():
            draft.types[nodes.keys[index]] = self._type(value)

        def constant(name: str, array: Array) -> Key:
            draft.constants.append((key := _Invented(name), array))
            return key

        empty = {key for key, array in draft.constants if not array.size}
        for index, operator in nodes.of_kind(schema.OPERATOR_NODE).items():
            node = self._node(operator, index, nodes)
            standardize(node, constant, empty)
            draft.nodes.append(node)
        return draft

    def _node(self, operator: Record, index: int, nodes: "_Nodes") -> NodeDraft:
        op_type, name = operator["operator"], nodes.names[index]
        label = f"node {name or index!r} ({op_type})"
        version = schema.OTHER_OPSETS.get(op_type, schema.OPSET)
        node = NodeDraft(op_type, [], [], version=version, name=name)
        for keys, role in ((node.inputs, "inputs"), (node.outputs, "outputs")):
            for item in operator[role] or ():
                keys += [None] if item < 0 else nodes.keys_of([item], f"the {role} of {label}")
        if op_type in _VARIADIC:
            node.outputs = [key or _Invented("(unused)") for key in node.outputs]
        table, found = schema.ATTRIBUTE_TABLES.get(op_type), operator["attributes"]
        if table is None or (found is None and op_type in schema.ATTRIBUTES_OPTIONAL):
            return node
        if found is None or found.table is not table:
            raise LoadError(f"{label} lacks its attributes, or has those of another operator")
        for field in table.fields:
            item = found.record[field.name]
            if field.kind is schema.GRAPH:
                item = self.graph(item)
            if item is not None:
                node.attributes[field.name] = int(item) if isinstance(item, bool) else item
        return node

    def _array(self, constant: Record, label: str) -> Array:
        shape, offset, dtype = constant["shape"], constant["data_offset"], constant["dtype"]
        if len(shape) > MAX_RANK:
            raise LoadError(f"{label} has rank {len(shape)}; the limit is {MAX_RANK}")
        count = math.prod(shape)
        if offset is None:
            if constant["data"] is None:
                raise LoadError(f"{label} has no data")
            elements: Array = constant["data"].record["elements"]
        elif self._tensors is None:
            raise LoadError(f"{label} has a data offset, but version 1 has no tensor section")
        elif dtype is None:
            raise LoadError(f"{label} has no element type")
        elif offset + count * dtype.itemsize > len(self._tensors):
            raise LoadError(
                f"{label} needs {count * dtype.itemsize} bytes at offset {offset} of a tensor "
                f"section of {len(self._tensors)} bytes; the file may be cut short"
            )
        else:
            elements = np.frombuffer(self._tensors, dtype, count, offset)
        try:
            return elements.reshape(shape)
        except ValueError:
            raise LoadError(
                f"{label} cannot have shape {list(shape)} with {elements.size} elements"
            ) from None

    def _type(self, value: Record) -> TensorType | None:
        if value["shape"] is None:
            return None if value["dtype"] is None else TensorType(value["dtype"])
        if len(value["shape"]) > MAX_RANK:
            raise LoadError(f"a value has rank {len(value['shape'])}; the limit is {MAX_RANK}")
        return TensorType(value["dtype"], tuple(map(self._dim, value["shape"])))

    def _dim(self, dim: Record) -> Dim:
        name = dim["name"]
        if not name:
            # rten-convert writes 0 for a size that is unknown and has no name.
            return int(dim["value"]) or dims.symbol()
        if name not in self._symbols:
            self._symbols[name] = dims.symbol(name)
        return self._symbols[name]


class _Nodes:
    """One graph's nodes by id, with a distinct key for each value and constant."""

    def __init__(self, graph: Record) -> None:
        self._members = [node["node"] for node in graph["nodes"] or ()]
        self.names: list[str] = [node["name"] or "" for node in graph["nodes"] or ()]
        operators = self.of_kind(schema.OPERATOR_NODE)
        # Subgraphs bind by name, so where a name repeats, it goes to the first of these.
        claimants = (
            *(item for role in ("captures", "inputs", "outputs") for item in graph[role] or ()),
            *(item for operator in operators.values() for item in operator["outputs"] or ()),
            *self.of_kind(schema.CONSTANT_NODE),
            *self.of_kind(schema.VALUE_NODE),
        )
        self.keys: dict[int, Key] = {}
        taken = {""}
        for index in dict.fromkeys(claimants):
            if 0 <= index < len(self.names) and index not in operators:
                name = self.names[index]
                self.keys[index] = (
                    _Invented(f"{name or 'value'}#{index}") if name in taken else name
                )
                taken.add(name)
        self.keys_of(graph["captures"], "the graph's captures")

    def of_kind(self, kind: Table) -> dict[int, Record]:
        return {index: m.record for index, m in enumerate(self._members) if m.table is kind}

    def keys_of(self, ids: Iterable[int] | None, place: str) -> list[Key]:
        try:
            return [self.keys[index] for index in ids or ()]
        except KeyError as error:
            raise LoadError(
                f"node id {error}, among {place}, is not that of a value or a constant; "
                f"the graph has {len(self.names)} nodes"
            ) from None
