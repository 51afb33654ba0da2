"""Decides how each node runs in a packed pass."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.analysis.shapes import RULE_FAILURES, site_of
from tenserve_engine.ir import Array, Expr, Graph, Node, Shape, TensorType, Value, dims
from tenserve_engine.ir.dtypes import INT64
from tenserve_engine.ops import Registry
from tenserve_engine.ops.batch_rules import in_element_order
from tenserve_engine.ops.fused.packed import Axes
from tenserve_engine.ops.fused.quantized import X_SCALE, X_ZERO
from tenserve_engine.ops.registry import FUSED, NEWEST
from tenserve_engine.passes.packing.axes import Extent, Mixes, element_order, operand_axes
from tenserve_engine.passes.patterns import kind_of


class Runs(enum.Enum):
    """How a node runs in a packed pass."""

    SHARED = "Once, on weights alone."
    BY_SHAPE = "For each request, on nothing but the shapes of its inputs."
    BY_REQUEST = "For each request."
    PACKED = "Once, on all requests' tokens."


class Step(NamedTuple):
    """A node whose values still have the types that they have in one request."""

    node: Node
    runs: Runs
    axes: Sequence[Axes | None] = ()
    """Where each input of a packed node is packed; None if it is skipped or shared."""


class Tables:
    """The values that say where each request's tokens are. `ops.fused.packed` describes them."""

    def __init__(self) -> None:
        self.tokens, self.rows = dims.symbol("tokens"), dims.unknown()
        self.sizes = Value("sizes", TensorType(INT64, (dims.symbol("requests"), 2)))
        self.sequences = Value("sequences", TensorType(INT64, (self.tokens, 3)))
        self.token_spans = Value("spans", TensorType(INT64, (self.tokens, 2)))
        self.row_spans = Value("spans", TensorType(INT64, (self.rows, 2)))


class Classifier:
    """Turns each node of a graph into a `Step`: packed if that is proved right, else by request."""

    def __init__(self, graph: Graph, operators: Registry, extent: Extent, tables: Tables) -> None:
        self._graph, self._operators, self._extent, self._tables = graph, operators, extent, tables
        self._shared = {tables.sizes, tables.token_spans, tables.row_spans}
        self._by_shape: set[Value] = set()
        self._readers: dict[Value, list[Node]] = {value: [] for value in graph.outputs}
        for node in graph.nodes:
            for value in node.operands:
                self._readers.setdefault(value, []).append(node)

    def steps(self) -> Iterator[Step]:
        tables = self._tables
        for spans in tables.token_spans, tables.row_spans:
            attributes = {"of_tokens": spans is tables.token_spans}
            node = Node("RequestSpans", [tables.sizes], [spans], attributes, domain=FUSED)
            node.origins = self._graph.nodes[0].origins
            yield Step(node, Runs.SHARED)
        yield from map(self._step, self._graph.nodes)

    def _step(self, node: Node) -> Step:
        if node.subgraphs or self._operators[node].random or self._operators.is_custom(node):
            return Step(node, Runs.BY_REQUEST)
        own = {value for value in node.operands if value.constant is None} - self._shared
        if not own:
            self._shared.update(node.outputs)
            return Step(node, Runs.SHARED)
        measures = node.op_type in ("Dimensions", "Shape") and own.issubset(self._graph.inputs)
        gives_tensors = all(isinstance(value.type, TensorType) for value in node.outputs)
        if gives_tensors and (measures or own <= self._by_shape):
            self._by_shape.update(node.outputs)
            return Step(node, Runs.BY_SHAPE)
        try:
            return self._packed(node)
        except (Mixes, *RULE_FAILURES):
            return Step(node, Runs.BY_REQUEST)

    def _packed(self, node: Node) -> Step:
        kind, axes = kind_of(node), self._extent.axes_of(node.outputs[0])
        if axes is None:
            raise Mixes
        if kind == (FUSED, "Attention") and axes.lengths == (2,):
            return self._attention(node, axes)
        if kind == ("", "DynamicQuantizeLinear"):
            return self._quantization(node, axes)
        if kind == ("", "Expand"):
            return self._expansion(node, axes)
        if self._operators[node].rows is in_element_order:
            return self._reshaping(node, axes)
        positions = range(len(node.inputs))
        return Step(node, Runs.PACKED, [self._operand_axes(node, p) for p in positions])

    def _operand_axes(self, node: Node, position: int) -> Axes | None:
        if node.inputs[position] is None:
            return None
        site, operator = site_of(node, self._operators), self._operators[node]
        found = {
            operand_axes(site, operator, position, index, self._extent, self._shared)
            for index, value in enumerate(node.outputs)
            if value in self._readers
        }
        if len(found) != 1:
            raise Mixes
        return found.pop()

    def _reshaping(self, node: Node, axes: Axes) -> Step:
        x, shape = node.operands[0], _shape_of(node.outputs[0])
        source = self._extent.axes_of(x)
        if source is None or element_order(_shape_of(x), source) != element_order(shape, axes):
            raise Mixes
        sizes = _packed_sizes(node, shape)
        sizes[axes.named[-1]] = -1
        reshape = _in_place_of(node, "Reshape", "", [x, Value.of(sizes)])
        return Step(reshape, Runs.PACKED, [source, None])

    def _expansion(self, node: Node, axes: Axes) -> Step:
        """Packing broadcasts along the tokens, which leaves the other axes to `Expand`."""
        source = self._operand_axes(node, 0)
        if source is None:
            raise Mixes
        sizes = Value.of(_packed_sizes(node, _shape_of(node.outputs[0])))
        expand = _in_place_of(node, "Expand", "", [node.inputs[0], sizes])
        return Step(expand, Runs.PACKED, [source, None])

    def _attention(self, node: Node, by_query: Axes) -> Step:
        query, keys, values, mask = map(node.input, range(4))
        rows = 0 if by_query.rows == 0 else 3
        axes: list[Axes | None] = [by_query, Axes(rows, (3,)), by_query]
        for value, wanted in zip(node.operands, axes, strict=False):
            if value.rank != 4 or self._extent.axes_of(value) != wanted:
                raise Mixes
        shape = _shape_of(node.outputs[0])
        if by_query.rows != 0 and self._extent.rows != 1:
            raise Mixes
        if shape[:3] != _shape_of(query)[:3] or any(
            _shape_of(x)[0] not in (1, self._extent.rows) for x in (query, keys, values)
        ):
            raise Mixes
        inputs = [query, keys, values, self._tables.sequences]
        attributes = self._operators[node].defaults | node.attributes
        axes.append(None)
        if mask:
            if mask.rank != 4 or mask in self._shared or mask.constant is not None:
                raise Mixes
            _, heads, queries, _ = _shape_of(mask)
            if isinstance(heads, Expr):
                raise Mixes
            attributes["by_pair"] = queries != 1
            inputs.append(mask)
            axes.append(Axes(0, (3,) if queries == 1 else (2, 3)))
        return Step(
            _in_place_of(node, "PackedAttention", FUSED, inputs, attributes), Runs.PACKED, axes
        )

    def _quantization(self, node: Node, axes: Axes) -> Step:
        """Only a product can take a scale and a zero point for each row in place of one in all."""
        x, (levels, scale, zero_point) = node.operands[0], node.outputs
        shape = _shape_of(x)
        _, _, before, between, _ = element_order(shape, axes)
        if before != 1 or between != 1 or len(shape) - 1 in axes.named:
            raise Mixes
        for value, position in (scale, X_SCALE), (zero_point, X_ZERO):
            if value in self._graph.outputs:
                raise Mixes
            for reader in self._readers.get(value, ()):
                is_product = kind_of(reader) == (FUSED, "IntegerLinear")
                places = [p for p, operand in enumerate(reader.inputs) if operand is value]
                if not is_product or reader.inputs[0] is not levels or places != [position]:
                    raise Mixes
        for value in scale, zero_point:
            value.type = TensorType(value.dtype, (*shape[:-1], 1))
        spans = self._tables.token_spans if axes.lengths else self._tables.row_spans
        quantize = _in_place_of(node, "DynamicQuantizeSpans", FUSED, [x, spans])
        return Step(quantize, Runs.PACKED, [axes, None])


def _shape_of(value: Value | None) -> Shape:
    if value is None or value.shape is None:
        raise Mixes
    return value.shape


def _packed_sizes(node: Node, shape: Shape) -> Array:
    """`shape` with 1 for each open size, to replace the node's shape operand if that is known."""
    if any(value.contents is None for value in node.operands[1:]) or 0 in shape:
        raise Mixes
    return np.array([1 if isinstance(size, Expr) else size for size in shape], INT64)


def _in_place_of(
    node: Node,
    op_type: str,
    domain: str,
    inputs: list[Value | None],
    attributes: dict[str, Any] | None = None,
) -> Node:
    version = 1 if domain else NEWEST
    return replace(
        node,
        op_type=op_type,
        domain=domain,
        version=version,
        inputs=inputs,
        attributes=attributes or {},
    )
