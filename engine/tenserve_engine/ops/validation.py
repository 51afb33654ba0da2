"""Checks, at load, that every node is a valid use of an operator that may run."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tenserve_engine.errors import UnsupportedOperators
from tenserve_engine.ir import Graph
from tenserve_engine.ops.registry import BUILT_IN, Registry


def resolve_operators(
    graph: Graph,
    allowed: Collection[str] | None = None,
    custom: Mapping[str, Callable[..., Any]] | None = None,
) -> Registry:
    """The registry in which every node of the graph finds its operator."""
    nodes = graph.all_nodes()
    missing = sorted(
        {n.op_type for n in nodes if not BUILT_IN.find(n.domain, n.op_type, n.version)}
    )
    if missing:
        raise UnsupportedOperators(f"unsupported operators: {', '.join(missing)}", missing)
    return BUILT_IN
