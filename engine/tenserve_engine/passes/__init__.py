"""Folding and fusion. Rules look at structure, types and constants, never at names."""

from collections.abc import Callable, Sequence

import numpy as np

from tenserve_engine.ir import Graph
from tenserve_engine.ops import Registry
from tenserve_engine.ops.registry import MICROSOFT
from tenserve_engine.passes import (
    activations,
    attention,
    formulas,
    normalization,
    precision,
    products,
    vendor,
)
from tenserve_engine.passes.rewriter import Editor, Rule, settle_captures
from tenserve_engine.passes.simplify import Folding, simplifications

# Large patterns come first, before smaller ones take their parts.
_FUSIONS = (
    [*normalization.RULES, *activations.RULES, *attention.RULES],
    products.RULES,
    formulas.RULES,
    formulas.EPILOGUES,
)


def optimize(graph: Graph, operators: Registry) -> None:
    """Rewrite the graph in place, leaving every value with its inferred type."""
    folding = Folding()

    def simplify() -> None:
        _sweep(
            graph, operators, lambda g: simplifications(g.inputs + g.captures, folding), infers=True
        )

    simplify()
    # The other rules read and write standard operators, and must be able to trust them.
    if operators.replaces_built_ins:
        return
    # Each of these leaves work for the simplifier, and most graphs need neither.
    if any(node.outputs[0].dtype == np.float16 for node in graph.all_nodes()):
        _sweep(graph, operators, lambda _: precision.RULES)
        simplify()
    if any(node.domain == MICROSOFT for node in graph.all_nodes()):
        _sweep(graph, operators, lambda _: vendor.RULES)
        simplify()
    for rules in _FUSIONS:
        _sweep(graph, operators, lambda _, rules=rules: rules)  # type: ignore[misc]


def lower(graph: Graph, operators: Registry) -> None:
    """Change only the names of the products that kernels take, in a graph with inferred types."""
    if not operators.replaces_built_ins:
        _sweep(graph, operators, lambda _: products.LOWERING)


def _sweep(
    graph: Graph,
    operators: Registry,
    rules_for: Callable[[Graph], Sequence[Rule]],
    *,
    infers: bool = False,
) -> None:
    with np.errstate(all="ignore"):
        Editor(graph, operators).sweep(rules_for(graph), infers=infers)
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            settle_captures(node)
            _sweep(subgraph, operators, rules_for, infers=infers)
