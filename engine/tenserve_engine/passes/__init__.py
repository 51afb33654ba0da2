"""Folding and fusion. Rules look at structure, types and constants, never at names."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tenserve_engine.ir import Graph
from tenserve_engine.ops import Registry
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes import (
    activations,
    attention,
    bags,
    classifiers,
    formulas,
    narrow_constants,
    normalization,
    precision,
    products,
    pushdown,
    quantized,
    standard_attention,
    vendor,
)
from tenserve_engine.passes.folding import Folding
from tenserve_engine.passes.patterns import kind_of
from tenserve_engine.passes.rewriter import Editor, Rule, settle_captures
from tenserve_engine.passes.simplify import CommonSubexpressions, simplifications
from tenserve_engine.storage.cache import Cache


def optimize(graph: Graph, operators: Registry, cache: Cache) -> None:
    """Rewrite the graph in place, leaving every value with its inferred type."""
    keep_narrow(graph, operators, cache)
    folding = Folding()
    simplify = partial(_simplify, graph, operators, folding)
    if quantized.has_groups(graph) and not operators.replaces_built_ins:
        folding.keeps_quantized_weights = True
        simplify()
        _apply(quantized.GROUP_RULES, graph, operators)
        folding.keeps_quantized_weights = False
    simplify()
    # The other rules read and write standard operators, and must be able to trust them.
    if operators.replaces_built_ins:
        return
    _widen_float16(graph, operators, folding)
    if _apply([*vendor.RULES, *standard_attention.RULES], graph, operators):
        simplify()
    # Large patterns come first, before smaller ones take their parts.
    _apply([*normalization.RULES, *activations.RULES, *attention.RULES], graph, operators)
    # Each layer's attention has just been given a mask of its own, and most are the same.
    if any(kind_of(node) == (FUSED, "Attention") for node in graph.all_nodes()):
        _sweep(graph, operators, lambda _: [Rule(None, CommonSubexpressions())])
    _apply([*bags.RULES, *classifiers.RULES], graph, operators)
    _apply([*products.RULES, *quantized.product_rules(cache)], graph, operators)
    _apply(formulas.RULES, graph, operators)
    _apply(formulas.EPILOGUES, graph, operators)
    _apply(pushdown.RULES, graph, operators)


def keep_narrow(graph: Graph, operators: Registry, cache: Cache) -> None:
    """Keep large constants from being widened whole. It must come before any folding."""
    if not operators.replaces_built_ins:
        _apply(narrow_constants.rules(graph, cache), graph, operators)


def canonicalize(graph: Graph, operators: Registry) -> None:
    """Only simplify, and move float16 arithmetic to float32, so that a caller's rules can match."""
    folding = Folding()
    _simplify(graph, operators, folding)
    _widen_float16(graph, operators, folding)


def apply_rules(rules: Sequence[Rule], graph: Graph, operators: Registry) -> None:
    """One sweep of a caller's own rules over the main graph, with types that follow."""
    with np.errstate(all="ignore"):
        Editor(graph, operators).sweep(rules, infers=True)


def lower(graph: Graph, operators: Registry) -> None:
    """Give products the fused forms that kernels take. The graph must have inferred types."""
    if not operators.replaces_built_ins:
        _apply(products.LOWERING, graph, operators)


def _simplify(graph: Graph, operators: Registry, folding: Folding) -> None:
    rules_for = partial(simplifications, operators=operators, folding=folding)
    _sweep(graph, operators, rules_for, infers=True)


def _widen_float16(graph: Graph, operators: Registry, folding: Folding) -> None:
    if any(node.outputs[0].dtype == np.float16 for node in graph.all_nodes()):
        _apply(precision.RULES, graph, operators)
        _simplify(graph, operators, folding)


def _apply(rules: Sequence[Rule], graph: Graph, operators: Registry) -> bool:
    """Sweep the graph if it has any operator that the rules are about, and say whether it had."""
    present = set(map(kind_of, graph.all_nodes()))
    applies = any(rule.kinds is None or rule.kinds & present for rule in rules)
    if applies:
        _sweep(graph, operators, lambda _: rules)
    return applies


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
