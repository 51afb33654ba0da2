"""Turns a graph into a program: binds each node, numbers values, and frees them early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.executor import with_bodies
from tenserve_engine.runtime.frames import Slots
from tenserve_engine.runtime.measures import measured_values, prologue_nodes
from tenserve_engine.runtime.memory import Footprint, may_grow, predictor
from tenserve_engine.runtime.program import Program, Step, Stretch
from tenserve_engine.storage.cache import Cache


@dataclass(frozen=True)
class Planner:
    operators: Registry
    cache: Cache
    select_kernel: Callable[[Node], Kernel | None] | None

    def plan(
        self, graph: Graph, footprint: Footprint | None = None, measured: Sequence[Value] = ()
    ) -> Program:
        """The program for a graph with inferred types, which this uses up.

        Only a main graph has a `footprint`, and only a subgraph has `measured` captures.
        """
        early = prologue_nodes(graph, self.operators) if footprint else {}
        nodes = [*early, *(node for node in graph.nodes if node not in early)]
        known = measured_values(graph, self.operators, measured)
        slots = Slots(graph.inputs + graph.captures, self.cache)
        last_user = {value: node for node in nodes for value in (*node.outputs, *node.operands)}
        kept = set(graph.outputs)
        last_user = {v: node for v, node in last_user.items() if v.producer and v not in kept}
        labels: list[Node] = []
        steps = []
        for node in nodes:
            label = _label_of(node)
            labels.append(label)
            kernel = self._bind(node, label, labels, known, compiled=node not in early)
            # A table that is only gathered from stays where it is, aligned or not.
            in_place = node.op_type.startswith("Gather")
            sources = [
                slots.of(v, in_place=in_place and not i) for i, v in enumerate(kernel.operands)
            ]
            target, *others = map(slots.of, node.outputs)
            spent = [
                v for v in dict.fromkeys(node.operands + node.outputs) if last_user.get(v) is node
            ]
            covered = footprint is not None and all(map(footprint.covers, node.outputs))
            guarded = not covered and not node.subgraphs and may_grow(node)
            if footprint:
                footprint.record(label, node.outputs, spent)
            step = Step(
                kernel.function,
                _fetcher(sources),
                target,
                tuple(others),
                tuple(map(slots.of, spent)),
                predictor(label, self.operators)
                if guarded and kernel.operands is node.inputs
                else None,
                not all(
                    v is None or v.constant is not None or v in known for v in kernel.inspected
                ),
                label,
                tuple(s for s, v in zip(sources, kernel.operands, strict=True) if v is not None),
            )
            steps.append(step)
            # Nodes and values refer to each other, and would hold unpacked weights until collected.
            node.inputs = []
        outputs = tuple(slots.of(value, in_place=True) for value in graph.outputs)
        body = tuple(steps[len(early) :])
        stretches = [Stretch(body, None)]
        if self.select_kernel:
            from tenserve_engine.runtime.stretches import stretches_of

            stretches = list(stretches_of(body, slots.frame, outputs, set(map(slots.of, known))))
        return Program(
            slots.frame,
            [value.type for value in graph.inputs],
            [value.type for value in graph.outputs],
            outputs,
            tuple(steps[: len(early)]),
            tuple(stretches),
            tuple(labels),
        )

    def _bind(
        self, node: Node, label: Node, labels: list[Node], known: set[Value], *, compiled: bool
    ) -> Kernel:
        operator = self.operators[node]
        if node.subgraphs:
            programs = {}
            for name, graph in node.subgraphs.items():
                pairs = zip(graph.captures, node.captures, strict=True)
                programs[name] = self.plan(
                    graph, None, [own for own, outer in pairs if outer in known]
                )
                labels += programs[name].nodes
            # A branch hands its results on unread, so it need not wait for them.
            passes_on = node.op_type == "If"
            bind = partial(operator.bind, label)
            function = with_bodies(bind, programs, len(node.inputs), settles=not passes_on)
            operands = [*node.inputs, *node.captures]
            return Kernel(function, operands, node.inputs if passes_on else node.outputs)
        if compiled and self.select_kernel and (kernel := self.select_kernel(node)):
            return kernel
        # Asking after the outputs covers an operator with no operands, such as a random one.
        return Kernel(operator.bind(node), node.inputs, node.outputs)


def _label_of(node: Node) -> Node:
    attributes = {name: a for name, a in node.attributes.items() if not isinstance(a, Graph)}
    outputs = [Value(value.name) for value in node.outputs]
    return replace(node, inputs=[], outputs=outputs, attributes=attributes, captures=[])


def _fetcher(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
