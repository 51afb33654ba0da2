"""Turns a graph into a program: binds each node, numbers values, and frees them early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from tenserve_engine.ir import Array, Graph, Node, Value
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.executor import with_bodies
from tenserve_engine.runtime.memory import Footprint, may_grow, predictor
from tenserve_engine.runtime.program import Program, Step
from tenserve_engine.storage.cache import Cache

Bound = tuple[Callable[..., Any], Sequence[Value | None]]
"""A function, and the values to call it with."""

_WORTH_SHARING = 2**20


@dataclass(frozen=True)
class Planner:
    operators: Registry
    cache: Cache
    select_kernel: Callable[[Node], Bound | None] | None

    def plan(self, graph: Graph, footprint: Footprint | None = None) -> Program:
        """The program for a graph with inferred types. Only a main graph has a `footprint`."""
        slots: dict[Value | None, int] = {v: i for i, v in enumerate(graph.inputs + graph.captures)}
        frame: list[Any] = [None] * len(slots)
        early = _shape_only_nodes(graph, self.operators) if footprint else {}
        nodes = [*early, *(node for node in graph.nodes if node not in early)]
        labels: list[Node] = []
        bound = [self._bind(node, labels, compiled=node not in early) for node in nodes]

        def slot_of(value: Value | None, *, gathered: bool = False) -> int:
            if value not in slots:
                slots[value] = len(frame)
                frame.append(value and value.constant)
            if not gathered and frame[slots[value]] is not None and value not in prepared:
                frame[slots[value]] = self._prepared(frame[slots[value]])
                prepared.add(value)
            return slots[value]

        prepared: set[Value | None] = set()
        last_reader = {value: node for node in nodes for value in (*node.outputs, *node.operands)}
        kept = set(graph.outputs)
        steps = []
        for node, (label, function, operands, is_kernel) in zip(nodes, bound, strict=True):
            # A table that is only gathered from stays where it is, aligned or not.
            gathers = node.op_type.startswith("Gather")
            fetched = [slot_of(v, gathered=gathers and i == 0) for i, v in enumerate(operands)]
            touched = dict.fromkeys((*node.operands, *node.outputs))
            spent = [v for v in touched if v.producer and last_reader[v] is node and v not in kept]
            target, *others = map(slot_of, node.outputs)
            covered = footprint is not None and all(map(footprint.covers, node.outputs))
            guarded = not (covered or node.subgraphs) and may_grow(node)
            predict = predictor(label, len(node.outputs), self.operators) if guarded else None
            if footprint:
                footprint.record(label, node.outputs, spent)
            freed = tuple(map(slot_of, spent))
            steps.append(
                Step(
                    function,
                    _fetcher(fetched),
                    target,
                    tuple(others),
                    freed,
                    predict,
                    not is_kernel,
                    label,
                )
            )
        outputs = tuple(slot_of(value, gathered=True) for value in graph.outputs)
        # Nodes and values refer to each other, and would hold the unpacked weights until collected.
        for node in nodes:
            node.inputs = []
        return Program(
            frame,
            [value.type for value in graph.inputs],
            [value.type for value in graph.outputs],
            outputs,
            tuple(steps[: len(early)]),
            tuple(steps[len(early) :]),
            tuple(labels),
        )

    def _bind(
        self, node: Node, labels: list[Node], *, compiled: bool
    ) -> tuple[Node, Callable[..., Any], Sequence[Value | None], bool]:
        attributes = {k: v for k, v in node.attributes.items() if not isinstance(v, Graph)}
        outputs = [Value(value.name) for value in node.outputs]
        label = replace(node, inputs=[], outputs=outputs, attributes=attributes, captures=[])
        labels.append(label)
        operator = self.operators[node]
        if node.subgraphs:
            programs = {name: self.plan(graph) for name, graph in node.subgraphs.items()}
            labels += (inner for program in programs.values() for inner in program.nodes)
            function = with_bodies(partial(operator.bind, label), programs, len(node.inputs))
            return label, function, [*node.inputs, *node.captures], False
        if compiled and self.select_kernel and (kernel := self.select_kernel(node)):
            return label, kernel[0], list(kernel[1]), True
        return label, operator.bind(node), node.inputs, False

    def _prepared(self, constant: Array) -> Array:
        """Aligned, since numpy would copy it for every product, and shared if it was computed."""
        owner = constant.base if isinstance(constant.base, np.ndarray) else constant
        computed = owner.flags.owndata and owner.nbytes >= _WORTH_SHARING
        if (constant.flags.aligned and not computed) or 0 in constant.strides:
            return constant
        return self.cache.array("aligned", [constant], lambda: constant)


def _fetcher(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _shape_only_nodes(graph: Graph, operators: Registry) -> dict[Node, None]:
    inputs, fixed = set(graph.inputs), set[Value]()
    nodes: dict[Node, None] = {}
    for node in graph.nodes:
        measures = node.op_type == "Dimensions" and inputs.issuperset(node.operands)
        follows = any(value in fixed for value in node.operands) and all(
            value in fixed or value.constant is not None for value in node.operands
        )
        is_plain = not operators[node].random and not node.subgraphs
        if is_plain and (measures or follows) and all(v.shape is not None for v in node.outputs):
            nodes[node] = None
            fixed.update(node.outputs)
    return nodes
