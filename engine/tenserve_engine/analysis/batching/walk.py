"""Follows every value through a graph and its subgraphs, for one choice of batch axes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tenserve_engine.analysis.batching.facts import (
    COUNTS,
    SHARED,
    Batch,
    Fact,
    Mixed,
    Refusal,
    Role,
    RowNumbers,
    Shared,
    symbolic_elements,
)
from tenserve_engine.analysis.batching.joins import join
from tenserve_engine.analysis.batching.loops import follow_loop, follow_scan
from tenserve_engine.analysis.batching.row_numbers import follow_row_numbers, numbers_the_rows
from tenserve_engine.analysis.batching.sequences import SEQUENCE_OPERATORS, follow_sequence
from tenserve_engine.analysis.batching.transfer import Transfer
from tenserve_engine.analysis.shapes import (
    MAX_TRACKED_ELEMENTS,
    RULE_FAILURES,
    infer_node,
    site_of,
)
from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Graph, Node, Value, dims, dtypes
from tenserve_engine.ops import Registry

Outcome: TypeAlias = list[Fact]
"""What is known of each output on one path."""

_MAX_FORK_DEPTH = 32


class Budget:
    """Bounds the work on all hypotheses and paths to a few passes over the graph."""

    def __init__(self, graph: Graph) -> None:
        self._visits = 4 * sum(1 for _ in graph.all_nodes()) + 5000

    def spend(self, node: Node) -> None:
        self._visits -= 1
        if self._visits < 0:
            raise Refusal.at(node, "is reached by too many paths to check them all")


class _DeadEnd(Refusal):
    """Every run that takes this path fails, merged or not, so the path has nothing to prove."""


class Walk:
    """Gives each value its role, in graph order, forking where branches differ."""

    def __init__(self, operators: Registry, batch: Batch, budget: Budget) -> None:
        self._operators, self._batch, self._budget = operators, batch, budget
        self._roles: dict[Value, Role] = {}

    def outcomes(self, graph: Graph, inputs: Sequence[Fact]) -> list[Outcome]:
        """The facts about the graph's outputs, once for each path that differs in them."""
        self._assume(graph.inputs, inputs)
        return self._proceed(graph, 0, 0)

    def _proceed(self, graph: Graph, start: int, forks: int) -> list[Outcome]:
        for index, node in enumerate(graph.nodes[start:], start + 1):
            self._budget.spend(node)
            if not node.subgraphs:
                self._roles.update(zip(node.outputs, self._visit(node), strict=True))
                continue
            paths = self._visit_subgraphs(node)
            if len(paths) > 1:
                if forks == _MAX_FORK_DEPTH:
                    raise Refusal.at(node, "leads to too many paths to check them all")
                resume = partial(self._resume, graph, index, forks + 1)
                return self._alternatives(partial(resume, path) for path in paths)
            self._assume(node.outputs, paths[0])
        return [self._facts(graph.outputs)]

    def _resume(self, graph: Graph, index: int, forks: int, path: Outcome) -> list[Outcome]:
        """Go on after a node whose branches give different ranks or roles, from one of them."""
        self._assume(graph.nodes[index - 1].outputs, path)
        return self._proceed(graph, index, forks)

    def _alternatives(self, paths: Iterable[Callable[[], list[Outcome]]]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        # Not the exceptions themselves, whose frames would keep the model alive.
        reasons = []
        for path in paths:
            try:
                for outcome in path():
                    self._include(outcomes, outcome)
            except _DeadEnd as dead_end:
                reasons.append(str(dead_end))
        if not outcomes:
            raise _DeadEnd(reasons[0])
        return outcomes

    def _include(self, outcomes: list[Outcome], new: Outcome) -> None:
        for index, old in enumerate(outcomes):
            pairs = zip(old, new, strict=True)
            joined = [join(a, b, lambda _: self._batch.some_size()) for a, b in pairs]
            if all(joined):
                outcomes[index] = [fact for fact in joined if fact]
                return
        outcomes.append(new)

    def _visit_subgraphs(self, node: Node) -> list[Outcome]:
        if node.op_type == "If":
            return self._visit_if(node)
        if all(isinstance(fact.role, Shared) for fact in self._facts(node.operands)):
            self._visit_shared(node)
            return [[Fact.of(value, SHARED) for value in node.outputs]]
        follow = {"Loop": follow_loop, "Scan": follow_scan}.get(node.op_type)
        if follow is None:
            raise Refusal.at(node, "may mix the rows of a batch in its subgraph")
        inputs = [self._facts([v])[0] if v else Fact(SHARED, None) for v in node.inputs]
        site = site_of(node, self._operators)
        try:
            facts = follow(site, inputs, partial(self._enter, node, "body"), self._batch)
        except _DeadEnd as dead_end:
            # The body may never run, so the node itself need not fail.
            raise Refusal(str(dead_end)) from None
        return [facts[: len(node.outputs)]]

    def _visit_if(self, node: Node) -> list[Outcome]:
        (condition,) = self._facts(node.operands[:1])
        if not isinstance(condition.role, Shared):
            raise Refusal.at(node, "chooses one branch for all rows, by their values or number")
        branches = ["then_branch", "else_branch"]
        known = condition.elements
        if known is not None and known.dtype == dtypes.BOOL and known.size == 1:
            del branches[known.item()]
        return self._alternatives(partial(self._enter, node, name, []) for name in branches)

    def _enter(self, node: Node, attribute: str, inputs: Sequence[Fact]) -> list[Outcome]:
        graph = node.subgraphs[attribute]
        self._assume(graph.captures, [Fact.of(v, self._role(v)) for v in node.captures])
        return self.outcomes(graph, inputs)

    def _visit(self, node: Node) -> list[Role]:
        roles = [self._role(value) for value in node.inputs]
        reads_shape = node.op_type in ("Shape", "Size")
        if not (reads_shape and isinstance(roles[0], Mixed) and roles[0].has_shape):
            _refuse_mixed(roles)
        if node.op_type == "CastLike":
            roles[1] = SHARED  # Only its element type is read.
        if all(role is SHARED for role in roles):
            return self._visit_shared(node)
        if COUNTS in roles:
            self._name_unknown_integers(node)
        infer_node(node, self._operators)

        if all(value.elements is not None for value in node.outputs):
            swayed = (self._batch.sways(*symbolic_elements(value)) for value in node.outputs)
            return [COUNTS if is_swayed else SHARED for is_swayed in swayed]
        if node.op_type == "Identity":
            return roles
        step = Transfer(site_of(node, self._operators), self._operators[node], roles, self._batch)
        try:
            results = _output_roles(step)
        except Refusal as refusal:
            results = [Mixed(str(refusal))] * len(node.outputs)
        if any(isinstance(role, Mixed) for role in results):
            _check_can_run(step)
        return results

    def _visit_shared(self, node: Node) -> list[Role]:
        infer_node(node, self._operators)
        for value in node.outputs:
            self._batch.settle((*(value.shape or ()), *symbolic_elements(value)))
        return [SHARED] * len(node.outputs)

    def _name_unknown_integers(self, node: Node) -> None:
        """Give unknown integers symbols, so that a shape of them and the batch size is readable."""
        for value in node.operands:
            if value.dtype is None or not dtypes.is_integer(value.dtype) or value.shape is None:
                continue
            size = dims.product(value.shape)
            small = isinstance(size, int) and 0 < size <= MAX_TRACKED_ELEMENTS
            if small and self._role(value) is SHARED and value.contents is None:
                value.elements = np.empty(np.array(value.shape, int), object)
                for index in np.ndindex(value.elements.shape):
                    value.elements[index] = self._batch.some_size(nonnegative=False)

    def _role(self, value: Value | None) -> Role:
        return SHARED if value is None else self._roles.get(value, SHARED)

    def _facts(self, values: Iterable[Value]) -> list[Fact]:
        facts = [Fact.of(value, self._role(value)) for value in values]
        _refuse_mixed(fact.role for fact in facts)
        return facts

    def _assume(self, values: Sequence[Value], facts: Sequence[Fact]) -> None:
        for value, fact in zip(values, facts, strict=True):
            value.type, value.elements = fact.type, fact.elements
            self._roles[value] = fact.role


def _output_roles(step: Transfer) -> list[Role]:
    try:
        if numbers_the_rows(step):
            return [RowNumbers(0)]
        if any(isinstance(role, RowNumbers) for role in step.roles):
            return [follow_row_numbers(step)]
        if step.operator.name in SEQUENCE_OPERATORS:
            return [follow_sequence(step)]
        return step.output_roles()
    except RULE_FAILURES:
        raise step.refusal("has shapes or axes that are known only at run time") from None


def _refuse_mixed(roles: Iterable[Role]) -> None:
    for role in roles:
        if isinstance(role, Mixed):
            raise Refusal(role.reason)


def _check_can_run(step: Transfer) -> None:
    """End a path whose node must fail, as scripted exports' branches for other ranks do."""
    if step.operator.shape is None:
        return
    try:
        step.operator.shape(step.site)
    except OperatorError as error:
        raise _DeadEnd.at(step.site.node, f"cannot run on a batch: {error}") from None
    except RULE_FAILURES:
        return
