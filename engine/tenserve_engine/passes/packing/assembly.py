"""Builds the graph of a packed pass from its steps.

The steps are sorted into as few stages as they allow. Each stage runs either once or for each
request, and values are packed and unpacked only between stages, so that kernels run in long
stretches.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tenserve_engine.ir import Graph, Node, SequenceType, TensorType, Value, dims
from tenserve_engine.ops.fused.packed import Axes, Memo
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.packing.axes import Extent
from tenserve_engine.passes.packing.steps import Runs, Step, Tables

_FIRST_STAGE = {Runs.SHARED: 0, Runs.BY_SHAPE: 1, Runs.BY_REQUEST: 2, Runs.PACKED: 3}


class Assembly:
    """The graph of a packed pass while it is being built."""

    def __init__(self, graph: Graph, extent: Extent, tables: Tables) -> None:
        self._graph, self._extent, self._tables = graph, extent, tables
        self._nodes: list[Node] = []
        self._lists = {value: _list_of(value) for value in graph.inputs}
        self._packed: dict[tuple[Value, Axes | None], Value] = {}
        self._made_packed: dict[Value, Axes | None] = {}
        """The outputs of packed steps, with the axes that they are made on."""

    def graph(self, steps: Sequence[Step]) -> Graph:
        """Its inputs are a list for each of the model's, `sizes` and `sequences`."""
        inputs = [*self._lists.values(), self._tables.sizes, self._tables.sequences]
        stages = self._stages(_needed(steps, self._graph.outputs))
        last_read = {
            value: number
            for number, stage in enumerate(stages)
            for step in stage
            for value in step.node.operands
        } | dict.fromkeys(self._graph.outputs, len(stages))
        for number, stage in enumerate(stages):
            nodes, runs = [step.node for step in stage], stage[0].runs
            if runs is Runs.SHARED:
                self._nodes += nodes
            elif runs is Runs.PACKED:
                self._add_packed(stage)
            else:
                made = (value for node in nodes for value in node.outputs)
                results = [value for value in made if last_read.get(value, 0) > number]
                self._add_loop(nodes, results, Memo() if runs is Runs.BY_SHAPE else None)
        outputs = [self._listed(value) for value in self._graph.outputs]
        return Graph(inputs, outputs, self._nodes, name=self._graph.name)

    def _stages(self, steps: Iterable[Step]) -> list[list[Step]]:
        """Shared steps, those on shapes, and then stages by request and packed ones in turn."""
        ready: dict[Value | None, int] = {}
        stages = defaultdict(list)
        for step in steps:
            stage = first = _FIRST_STAGE[step.runs]
            for value in step.node.operands:
                stage = max(stage, ready.get(value, 0))
            for operand, axes in zip(step.node.inputs, step.axes, strict=False):
                if operand in self._made_packed and self._made_packed[operand] != axes:
                    stage = max(stage, ready[operand] + 1)
            stage += (stage - first) % 2
            stages[stage].append(step)
            for value in step.node.outputs:
                ready[value] = stage
                if step.runs is Runs.PACKED:
                    self._made_packed[value] = self._extent.axes_of(value)
        return [stages[number] for number in sorted(stages)]

    def _add_packed(self, stage: Sequence[Step]) -> None:
        for node, _, placed in stage:
            for value, axes in zip(node.inputs, placed, strict=True):
                if value and axes and (value, axes) not in self._packed:
                    self._add_pack(value, axes, node)
            for value in node.outputs:
                axes = self._made_packed[value]
                self._packed[value, axes] = self._packed_twin(value, axes)
        for node, _, placed in stage:
            pairs = zip(node.inputs, placed, strict=True)
            inputs = [self._packed[v, axes] if v and axes else v for v, axes in pairs]
            outputs = [self._packed[value, self._made_packed[value]] for value in node.outputs]
            self._nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def _add_pack(self, value: Value, axes: Axes, reader: Node) -> None:
        packed = self._packed[value, axes] = self._packed_twin(value, axes)
        inputs = [self._listed(value), self._tables.sizes]
        self._add("PackRequests", inputs, [packed], reader.origins, axes=axes)

    def _packed_twin(self, value: Value, axes: Axes | None) -> Value:
        if axes is None or value.shape is None:
            return Value(value.name, TensorType(value.dtype))
        counts = self._tables.rows, self._tables.tokens, dims.unknown()
        shape = list(axes.shape_of(value.shape, 1, 1))
        shape[axes.named[-1]] = counts[len(axes.lengths)]
        return Value(value.name, TensorType(value.dtype, tuple(shape)))

    def _listed(self, value: Value) -> Value:
        """The list of each request's own value."""
        if value in self._lists:
            return self._lists[value]
        if value in self._made_packed and value.producer:
            axes, self._lists[value] = self._made_packed[value], _list_of(value)
            inputs = [self._packed[value, axes], self._tables.sizes]
            self._add(
                "UnpackRequests", inputs, [self._lists[value]], value.producer.origins, axes=axes
            )
        else:
            self._add_loop([], [value], None)
        return self._lists[value]

    def _add_loop(self, nodes: list[Node], results: list[Value], memo: Memo | None) -> None:
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys([*(value for node in nodes for value in node.operands), *results])
        outer = [value for value in read if value not in made and value.constant is None]
        own = [value for value in outer if value in self._lists or value in self._made_packed]
        shared = [value for value in outer if value not in own]
        body = Graph(own, results, nodes, captures=shared).copy()
        inputs = [self._tables.sizes, *map(self._listed, own)]
        lists = list(map(_list_of, results))
        origins = [origin for node in nodes or self._graph.nodes[:1] for origin in node.origins]
        loop = self._add("ForEachRequest", inputs, lists, origins, body=body, memo=memo)
        loop.captures = shared
        self._lists.update(zip(results, lists, strict=True))

    def _add(
        self,
        op_type: str,
        inputs: Sequence[Value],
        outputs: list[Value],
        origins: Iterable[Node],
        **attributes: Any,
    ) -> Node:
        node = Node(op_type, list(inputs), outputs, attributes, domain=FUSED)
        node.origins = tuple(dict.fromkeys(origins))
        self._nodes.append(node)
        return node


def _list_of(value: Value) -> Value:
    return Value(value.name, SequenceType(value.type))


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """The steps that the outputs still need: a packed Reshape reads no computed shape."""
    nodes = set(Graph([], [], [step.node for step in steps]).nodes_needed_for(outputs))
    return [step for step in steps if step.node in nodes]
