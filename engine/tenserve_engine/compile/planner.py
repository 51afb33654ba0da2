"""Turns a graph into a program: binds each node, numbers values, and frees them early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

from tenserve_engine.analysis.shapes import RULE_FAILURES
from tenserve_engine.compile.prologue import measured_values, prologue_nodes
from tenserve_engine.compile.slots import Slots
from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.executor import with_bodies
from tenserve_engine.runtime.footprint import Footprint, may_grow, predictor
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
        return _Draft(self, graph, footprint, measured).program()


class _Draft:
    """The program of one graph while it is being written."""

    def __init__(
        self, planner: Planner, graph: Graph, footprint: Footprint | None, measured: Sequence[Value]
    ) -> None:
        self._planner, self._graph, self._footprint = planner, graph, footprint
        self._operators = operators = planner.operators
        self._early = prologue_nodes(graph, operators) if footprint else {}
        self._late = [node for node in graph.nodes if node not in self._early]
        self._last_user = _last_users([*self._early, *self._late], graph.outputs)
        self._measured = measured_values(graph, operators, measured)
        self._slots = Slots(graph.inputs + graph.captures, planner.cache)
        self._labels: list[Node] = []

    def program(self) -> Program:
        graph, slots = self._graph, self._slots
        prologue, body = tuple(map(self._step, self._early)), tuple(map(self._step, self._late))
        outputs = tuple(slots.of(value, in_place=True) for value in graph.outputs)
        return Program(
            frame=slots.frame,
            input_types=[value.type for value in graph.inputs],
            output_types=[value.type for value in graph.outputs],
            outputs=outputs,
            prologue=prologue,
            stretches=self._stretches(body, outputs),
            nodes=tuple(self._labels),
        )

    def _stretches(self, body: tuple[Step, ...], outputs: Sequence[int]) -> tuple[Stretch, ...]:
        if not self._planner.select_kernel:
            return (Stretch(body, None),)
        from tenserve_engine.runtime.replay import stretches_of

        measured = set(map(self._slots.of, self._measured))
        return tuple(stretches_of(body, self._slots.frame, outputs, measured))

    def _step(self, node: Node) -> Step:
        slots, label = self._slots, _label_of(node)
        self._labels.append(label)
        kernel = self._control_flow(node, label) if node.subgraphs else self._kernel(node)
        # A table that is only gathered from stays where it is, aligned or not.
        gathers = node.op_type.startswith("Gather")
        sources = [
            slots.of(value, in_place=gathers and position == 0)
            for position, value in enumerate(kernel.operands)
        ]
        touched = dict.fromkeys(node.operands + node.outputs)
        spent = [value for value in touched if self._last_user.get(value) is node]
        if self._footprint:
            self._footprint.record(label, node.outputs, spent)
        target, *others = map(slots.of, node.outputs)
        step = Step(
            function=kernel.function,
            fetch=_fetcher(sources),
            target=target,
            others=tuple(others),
            spent=tuple(map(slots.of, spent)),
            predict=predictor(label, self._operators) if self._needs_guard(node, kernel) else None,
            reads_data=any(map(self._is_data, kernel.inspected)),
            node=label,
            sources=tuple(s for s, value in zip(sources, kernel.operands, strict=True) if value),
        )
        # Nodes and values refer to each other, and would hold unpacked weights until collected.
        node.inputs = []
        return step

    def _is_data(self, value: Value | None) -> bool:
        return value is not None and value.constant is None and value not in self._measured

    def _needs_guard(self, node: Node, kernel: Kernel) -> bool:
        """Subgraphs guard their own steps, and kernels that packed an input their own buffers."""
        if kernel.operands is not node.inputs:
            return False
        foreseen = self._footprint and all(map(self._footprint.covers, node.outputs))
        return not foreseen and may_grow(node)

    def _kernel(self, node: Node) -> Kernel:
        select = self._planner.select_kernel
        try:
            if select and node not in self._early and (kernel := select(node)):
                return kernel
        except RULE_FAILURES:
            pass  # If the node ever runs, its operator will say what is wrong with it.
        # Asking after the outputs covers an operator with no operands, such as a random one.
        return Kernel(self._operators[node].bind(node), node.inputs, node.outputs)

    def _control_flow(self, node: Node, label: Node) -> Kernel:
        operator, programs = self._operators[node], {}
        for name, graph in node.subgraphs.items():
            pairs = zip(graph.captures, node.captures, strict=True)
            measured = [own for own, outer in pairs if outer in self._measured]
            programs[name] = self._planner.plan(graph, None, measured)
            self._labels += programs[name].nodes
        # A branch hands its results on unread, so it need not wait for them.
        passes_on = node.op_type == "If" and not operator.random
        bind = partial(operator.bind, label)
        function = with_bodies(bind, programs, len(node.inputs), settles=not passes_on)
        inspected = node.inputs if passes_on else node.outputs
        return Kernel(function, [*node.inputs, *node.captures], inspected)


def _last_users(nodes: Sequence[Node], kept: Sequence[Value]) -> dict[Value, Node]:
    """The node after which each computed value can be freed."""
    users = {v: node for node in nodes for v in (*node.outputs, *node.operands) if v.producer}
    for value in kept:
        users.pop(value, None)
    return users


def _label_of(node: Node) -> Node:
    attributes = {name: a for name, a in node.attributes.items() if not isinstance(a, Graph)}
    outputs = [Value(value.name) for value in node.outputs]
    return replace(node, inputs=[], outputs=outputs, attributes=attributes, captures=[])


def _fetcher(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
