"""A lowered graph as the format's tables."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer.encoding import TENSOR_ALIGNMENT
from tenserve_engine.formats.rten.flatbuffer.layout import Member, Record, Table
from tenserve_engine.formats.rten.writing.attributes import stored_attributes
from tenserve_engine.formats.rten.writing.narrowing import clamped, stored_dtype
from tenserve_engine.ir import Array, Dim, DType, Graph, Node, Value, dims
from tenserve_engine.ir.sizes import round_up

_MAX_INLINE_ELEMENTS = 16
_MAX_SIZE = 2**32 - 1


class ModelRecords:
    """`graph` is the main graph's record; `tensors` is the tensor section, with offsets."""

    def __init__(self, graph: Graph, *, inline: bool) -> None:
        self.tensors: list[tuple[int, Array, DType]] = []
        self._inline = inline
        self._section_size = 0
        self._names: dict[Value, str] = {}
        self._counts: dict[str, int] = {}
        self._dim_names: dict[Dim, str] = {}
        interface = (*graph.inputs, *graph.outputs)
        taken = {_given_name(dim) for value in interface for dim in value.shape or ()}
        self._spare_dim_names = (name for n in count() if (name := f"size_{n}") not in taken)
        for value in (*interface, *graph.values()):
            self.name(value)
        self.graph = _GraphRecord(self, graph, None, {}).record

    def name(self, value: Value) -> str:
        """Subgraphs bind by name, so no two values of the model may share one."""
        if value not in self._names:
            name = stem = value.name or "value"
            while name in self._counts:
                self._counts[stem] += 1
                name = f"{stem}_{self._counts[stem]}"
            self._counts[name] = 0
            self._names[value] = name
        return self._names[value]

    def constant(self, array: Array) -> Record:
        dtype = stored_dtype(array.dtype, constant=True)
        record = {"shape": array.shape, "dtype": dtype}
        if self._inline or array.size <= _MAX_INLINE_ELEMENTS:
            data = Member(schema.INLINE_DATA[dtype], {"elements": clamped(array)})
            return record | {"data": data}
        offset = round_up(self._section_size, TENSOR_ALIGNMENT)
        self.tensors.append((offset, clamped(array), dtype))
        self._section_size = offset + array.size * dtype.itemsize
        return record | {"data_offset": offset}

    def variable(self, value: Value) -> Record:
        return {
            "shape": value.shape and tuple(map(self._dim, value.shape)),
            "dtype": None if value.dtype is None else stored_dtype(value.dtype),
        }

    def _dim(self, dim: Dim) -> Record:
        """RTen takes a dimension without a name for a fixed one."""
        if isinstance(dim, int) and 0 <= dim <= _MAX_SIZE:
            return {"value": dim}
        if dim not in self._dim_names:
            self._dim_names[dim] = _given_name(dim) or next(self._spare_dim_names)
        return {"name": self._dim_names[dim]}


def _given_name(dim: Dim) -> str | None:
    return str(dim) if dims.as_symbol(dim) and str(dim) != "?" else None


class _GraphRecord:
    def __init__(
        self,
        model: ModelRecords,
        graph: Graph,
        outer: _GraphRecord | None,
        captured: dict[Value, Value],
    ) -> None:
        self._model, self._outer, self._captured = model, outer, captured
        self._nodes: list[Record] = []
        self._ids: dict[Value, int] = {}
        self._captures: list[int] = []

        read = {value for node in graph.all_nodes() for value in node.operands}
        read.update(v for n in graph.all_nodes() for g in n.subgraphs.values() for v in g.outputs)
        self._ids_of(value for value in graph.constants if value in read)
        inputs = self._ids_of(graph.inputs)
        results = self._ids_of(graph.outputs)
        for node in graph.nodes:
            self._add_operator(node)
        self.record = {
            "inputs": inputs,
            "outputs": results if outer is None else self._owned(graph.outputs),
            "nodes": self._nodes,
            "captures": self._captures or None,
        }

    def _owned(self, outputs: list[Value]) -> list[int]:
        """A subgraph's outputs must be distinct nodes of its own, so the others are copied."""
        ids: list[int] = []
        for value in outputs:
            if self._id(value) in (*self._captures, *ids):
                copy = Value(value.name, value.type)
                self._add_operator(Node("Identity", [value], [copy], version=schema.OPSET))
                value = copy
            ids.append(self._id(value))
        return ids

    def _add_operator(self, node: Node) -> None:
        attributes = stored_attributes(node)
        outer_values = [self._captured.get(value, value) for value in node.captures]
        for name, subgraph in node.subgraphs.items():
            assert attributes is not None
            captured = dict(zip(subgraph.captures, outer_values, strict=True))
            attributes.record[name] = _GraphRecord(self._model, subgraph, self, captured).record
        operator = {
            "operator": node.op_type,
            "attributes": attributes,
            "inputs": [-1 if value is None else self._id(value) for value in node.inputs],
            "outputs": [self._id(value) if value.name else -1 for value in node.outputs],
        }
        self._append(node.name, schema.OPERATOR_NODE, operator)

    def _ids_of(self, values: Iterable[Value]) -> list[int]:
        return [self._id(value) for value in values]

    def _id(self, value: Value) -> int:
        """A value gets its node when first mentioned, so a graph captures only what it reads."""
        if value not in self._ids:
            self._ids[value] = len(self._nodes)
            name = self._model.name(self._captured.get(value, value))
            if value in self._captured or (self._outer and self._outer._sees(value)):
                self._captures.append(self._ids[value])
                self._append(name, schema.VALUE_NODE, {})
            elif value.constant is not None:
                self._append(name, schema.CONSTANT_NODE, self._model.constant(value.constant))
            else:
                self._append(name, schema.VALUE_NODE, self._model.variable(value))
        return self._ids[value]

    def _sees(self, value: Value) -> bool:
        return value in self._ids or (self._outer is not None and self._outer._sees(value))

    def _append(self, name: str, kind: Table, record: Record) -> None:
        self._nodes.append({"name": name, "node": Member(kind, record)})
