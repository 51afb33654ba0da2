"""Rewrites a fused graph so that one run serves several requests of unequal length.

A node that is proved to keep tokens apart runs once, on all requests' tokens. Attention is told
where each sequence starts. Every other node runs for each request, on that request's own values.
So each request gets what it gets alone, whatever the graph does with masks and positions, and the
only question is whether enough of the work is shared.
"""

from collections.abc import Callable

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Graph, Node, Value, dims
from tenserve_engine.ops import Registry
from tenserve_engine.passes.packing.assembly import Assembly
from tenserve_engine.passes.packing.axes import Extent
from tenserve_engine.passes.packing.masks import narrow_masks
from tenserve_engine.passes.packing.steps import Classifier, Runs, Tables

__all__ = ["Extent", "pack"]


def pack(graph: Graph, operators: Registry, weights_of: Callable[[Node], int]) -> Extent | Decline:
    """Rewrite a graph with inferred types in place, unless most weights would serve one request.

    It then takes a list for each input, followed by `sizes` and `sequences`, and gives lists.
    `weights_of` says how many weights a node multiplies by.
    """
    if not operators.replaces_built_ins:
        narrow_masks(graph, operators)
    weights = {
        node: count
        for node in graph.nodes
        if (count := sum(map(weights_of, Graph([], [], [node]).all_nodes())))
    }
    if not weights:
        return Decline("no operator multiplies by weights, so a shared pass would save nothing")
    extent = _best_extent(weights)
    if extent is None:
        return Decline(_obstacle(graph, max(weights, key=weights.__getitem__), None))

    tables = Tables()
    steps = list(Classifier(graph, operators, extent, tables).steps())
    alone = {step.node for step in steps if step.runs is Runs.BY_REQUEST}
    unshared = {node: count for node, count in weights.items() if node in alone}
    if 2 * sum(unshared.values()) > sum(weights.values()):
        _discard({step.node for step in steps}.difference(graph.nodes))
        return Decline(_obstacle(graph, max(unshared, key=unshared.__getitem__), extent))
    packed = Assembly(graph, extent, tables).graph(steps)
    _discard({*graph.nodes, *(step.node for step in steps)}.difference(packed.nodes))
    graph.inputs, graph.outputs, graph.nodes = packed.inputs, packed.outputs, packed.nodes
    return extent


def _discard(nodes: set[Node]) -> None:
    """Break the nodes' reference cycles, which would hold weights until a collection."""
    Graph([], [], list(nodes)).unlink()
    for node in nodes:
        node.inputs = []


def _best_extent(weights: dict[Node, int]) -> Extent | None:
    """The extent under which the most weights give values that can be packed."""
    candidates = dict.fromkeys(Extent.of(node.outputs[0]) for node in weights)

    def packed_weights(extent: Extent) -> int:
        return sum(count for node, count in weights.items() if extent.axes_of(node.outputs[0]))

    return max(filter(None, candidates), key=packed_weights, default=None)


def _obstacle(graph: Graph, node: Node, extent: Extent | None) -> str:
    """Why a node with many weights would run for each request."""
    result = node.outputs[0]
    if node.subgraphs:
        return f"{node!r} has the model's weights in its subgraphs, which run for each request"
    if not _is_determined(result):
        ancestors = graph.nodes_needed_for([result])
        first = next(n for n in ancestors if not all(map(_is_determined, n.outputs)) or n is node)
        return f"{first!r} gives sizes that are known only at run time"
    if not dims.symbols_of(*result.shape or ()):
        return f"{node!r} gives a result of fixed size, with no axis to pack along"
    if extent is None or extent.axes_of(result) is None:
        return f"{node!r} gives a result whose size varies in more than its rows and their length"
    return f"{node!r} may mix tokens, so it would run for each request"


def _is_determined(value: Value) -> bool:
    return value.shape is not None and dims.is_determined(*value.shape)
