"""Turns a graph into steps: chooses each node's kernel or numpy function, and numbers values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from tenserve_engine.compile.blocks import arranged
from tenserve_engine.compile.prologue import prologue_nodes, shape_values
from tenserve_engine.compile.sizes import known_sizes, may_grow, predictor
from tenserve_engine.compile.slots import Slots
from tenserve_engine.compile.workload import weight_uses
from tenserve_engine.decline import Decline
from tenserve_engine.ir import Dim, Graph, Node, SequenceType, Value
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops import Registry
from tenserve_engine.passes.attempts import attempt
from tenserve_engine.runtime.executor import with_bodies
from tenserve_engine.runtime.steps import Block, Step
from tenserve_engine.storage.cache import Cache

_SHAPES_ONLY = Decline("it depends on shapes alone, and runs once for each set of them")
_VIEW = Decline("it reads no elements, so it needs none")
_CONTROL_FLOW = Decline("it only runs its subgraphs")


class Planner:
    """Plans one model's main graph and its subgraphs."""

    def __init__(
        self, operators: Registry, cache: Cache, select_kernel: Callable[[Node], Kernel | Decline]
    ) -> None:
        self.operators, self.cache = operators, cache
        self._select_kernel = select_kernel
        self._work_in_kernels = self._work_in_numpy = 0

    def plan(self, graph: Graph, *, with_prologue: bool) -> Block:
        """The steps of a main graph with inferred types. The nodes lose their inputs."""
        early = prologue_nodes(graph, self.operators) if with_prologue else []
        return _Draft(self, graph, early, known_sizes(graph), ()).block()

    @property
    def needs_blas(self) -> bool:
        """Whether more than a small part of the planned products is left to numpy."""
        return self._work_in_kernels <= 10 * self._work_in_numpy

    def kernel_for(self, node: Node) -> Kernel | Decline:
        kernel = attempt(partial(self._select_kernel, node), node, self.operators)
        if isinstance(kernel, Decline):
            self._work_in_numpy += weight_uses(node, self.operators)
        else:
            self._work_in_kernels += weight_uses(node, self.operators)
        return kernel


class _Draft:
    """The block of one graph while it is being planned."""

    def __init__(
        self,
        planner: Planner,
        graph: Graph,
        early: Sequence[Node],
        sizes: dict[Value, Dim],
        shape_captures: Sequence[Value],
    ) -> None:
        """A subgraph has no known `sizes`, and some of its captures may follow from shapes."""
        self._planner, self._graph, self._operators = planner, graph, planner.operators
        self._early = dict.fromkeys(early)
        self._shape_values = shape_values(graph, planner.operators, shape_captures)
        self._sizes = sizes
        self._slots = Slots(graph.inputs + graph.captures, planner.cache)

    def block(self) -> Block:
        graph, slots = self._graph, self._slots
        prologue = [step for node in self._early for step in self._steps(node)]
        late = (node for node in graph.nodes if node not in self._early)
        body = [step for node in late for step in self._steps(node)]
        block = Block(
            frame=slots.frame,
            input_types=[value.type for value in graph.inputs],
            output_types=[value.type for value in graph.outputs],
            outputs=tuple(slots.of(value, in_place=True) for value in graph.outputs),
            prologue=(),
            segments=(),
            sizes={slots.of(value, in_place=True): size for value, size in self._sizes.items()},
            shape_slots=frozenset(map(slots.of, self._shape_values)),
        )
        return arranged(block, prologue, body)

    def _steps(self, node: Node) -> list[Step]:
        label, bodies = _label_of(node), self._bodies(node)
        choice = self._choose_kernel(node)
        if isinstance(choice, Decline):
            call, name, reason = self._numpy_call(node, label, bodies), None, choice.reason
        else:
            call, name, reason = choice, choice.name, None
        # A table of which a run reads a few rows stays where it is, aligned or not.
        looks_up = self._operators[node].looks_up
        slots = [
            self._slots.of(value, in_place=looks_up and position == 0)
            for position, value in enumerate(call.operands)
        ]
        step = Step(
            function=call.function,
            fetch=_fetcher(slots),
            sources=tuple(slot for slot, value in zip(slots, call.operands, strict=True) if value),
            targets=tuple(map(self._slots.of, node.outputs)),
            predict=predictor(label, self._operators) if self._needs_guard(node, call) else None,
            reads_data=any(map(self._is_data, call.inspected)),
            node=label,
            kernel=name,
            no_kernel_reason=reason,
            bodies=tuple(bodies.values()),
        )
        node.inputs = []  # Frees a weight as soon as its packed copy exists.
        return [step] if call.finish is None else self._with_finish(step, call.finish)

    def _with_finish(self, step: Step, finish: Callable[[Any], Any]) -> list[Step]:
        """Split off a kernel's numpy end, so that the rest can be replayed."""
        slot = self._slots.of(Value())
        end = replace(step, function=finish, fetch=_fetcher([slot]), sources=(slot,), kernel=None)
        end.predict, end.reads_data, end.finishes_kernel = None, True, True
        return [replace(step, targets=(slot,)), end]

    def _choose_kernel(self, node: Node) -> Kernel | Decline:
        operator = self._operators[node]
        if node.subgraphs:
            return _CONTROL_FLOW
        if node in self._early:
            return _SHAPES_ONLY
        if operator.view or operator.reads_only_shapes:
            return _VIEW
        return self._planner.kernel_for(node)

    def _numpy_call(self, node: Node, label: Node, bodies: dict[str, Block]) -> Kernel:
        """The operator's own function, in the form of a kernel."""
        operator = self._operators[node]
        if bodies:
            bind, syncs = partial(operator.bind, label), not operator.forwards
            function = with_bodies(bind, bodies, len(node.inputs), syncs=syncs)
            inspected: Sequence[Value | None] = node.inputs if operator.forwards else node.outputs
            return Kernel(function, [*node.inputs, *node.captures], inspected)
        if operator.reads_only_shapes:
            return Kernel(operator.bind(node), node.inputs, ())
        # Asking after the outputs covers an operator with no operands, such as a random one.
        inspected = node.inputs[1:] if operator.view else node.outputs
        function = operator.bind(node)
        if isinstance(operator.function, type):
            function = function.__call__  # type: ignore[operator]  # Quicker than the instance.
        return Kernel(function, node.inputs, inspected)

    def _bodies(self, node: Node) -> dict[str, Block]:
        bodies = {}
        for name, graph in node.subgraphs.items():
            pairs = zip(graph.captures, node.captures, strict=True)
            shape_captures = [own for own, outer in pairs if outer in self._shape_values]
            bodies[name] = _Draft(self._planner, graph, (), {}, shape_captures).block()
        return bodies

    def _is_data(self, value: Value | None) -> bool:
        return value is not None and value.constant is None and value not in self._shape_values

    def _needs_guard(self, node: Node, call: Kernel) -> bool:
        """Whether the step's size must be predicted from its operands, under a memory limit.

        Subgraphs, sequences, and kernels that packed an input guard their own memory.
        """
        if call.operands is not node.inputs or isinstance(node.outputs[0].type, SequenceType):
            return False
        return not all(value in self._sizes for value in node.outputs) and may_grow(node)


def _label_of(node: Node) -> Node:
    """A copy of the node that refers to no other of its graph, and is in no cycle."""
    attributes = {name: a for name, a in node.attributes.items() if not isinstance(a, Graph)}
    label = replace(node, inputs=[], outputs=[], attributes=attributes, captures=[])
    label.outputs = [Value(value.name) for value in node.outputs]
    return label


def _fetcher(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
