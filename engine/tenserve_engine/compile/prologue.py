"""Finds what a graph computes from shapes alone, which is the same whenever those are."""

from collections.abc import Callable, Iterator, Sequence

from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ir.dtypes import BOOL, INT32, INT64
from tenserve_engine.ops import Registry


def prologue_nodes(graph: Graph, operators: Registry) -> list[Node]:
    """The nodes that depend on nothing but the shapes of the graph's inputs, in order."""
    inputs = set(graph.inputs)

    def starts(node: Node) -> bool:
        return operators[node].reads_only_shapes and inputs.issuperset(node.operands)

    def gives_tensors(node: Node) -> bool:
        return all(value.shape is not None for value in node.outputs)

    return list(_descendants(graph, operators, (), starts, gives_tensors))


def shape_values(graph: Graph, operators: Registry, captures: Sequence[Value]) -> set[Value]:
    """The few integers and truth values that follow from `captures` and the shapes of any value."""

    def starts(node: Node) -> bool:
        return operators[node].reads_only_shapes

    def gives_indices(node: Node) -> bool:
        return not operators[node].counts and all(map(_holds_indices, node.outputs))

    nodes = _descendants(graph, operators, captures, starts, gives_indices)
    return {*captures, *(value for node in nodes for value in node.outputs)}


def _holds_indices(value: Value) -> bool:
    return value.rank in (0, 1) and value.dtype is not None and value.dtype in (BOOL, INT32, INT64)


def _descendants(
    graph: Graph,
    operators: Registry,
    given: Sequence[Value],
    starts: Callable[[Node], bool],
    admits: Callable[[Node], bool],
) -> Iterator[Node]:
    """The starting nodes and those that read only their results, `given` and constants."""
    values = set(given)
    for node in graph.nodes:
        computed = [value for value in node.operands if value.constant is None]
        follows = computed and values.issuperset(computed)
        is_pure = not operators[node].random and not node.subgraphs
        if is_pure and (starts(node) or follows) and admits(node):
            values.update(node.outputs)
            yield node
