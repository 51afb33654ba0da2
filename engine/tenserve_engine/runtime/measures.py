"""Finds what a graph computes from shapes alone, which is the same whenever those are."""

from collections.abc import Callable, Iterator, Sequence

from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ir.dtypes import BOOL, INT32, INT64
from tenserve_engine.ops import Registry


def prologue_nodes(graph: Graph, operators: Registry) -> dict[Node, None]:
    """The nodes that depend on nothing but the shapes of the graph's inputs, in order."""
    inputs = set(graph.inputs)

    def starts(node: Node) -> bool:
        return node.op_type == "Dimensions" and inputs.issuperset(node.operands)

    def gives_tensors(node: Node) -> bool:
        return all(value.shape is not None for value in node.outputs)

    return dict.fromkeys(_descendants(graph, operators, set(), starts, gives_tensors))


def measured_values(graph: Graph, operators: Registry, captures: Sequence[Value]) -> set[Value]:
    """The integers and truth values that follow from the shapes of any values."""

    def starts(node: Node) -> bool:
        return node.op_type in ("Dimensions", "Shape")

    def gives_indices(node: Node) -> bool:
        dtypes = (value.dtype for value in node.outputs)
        small = all(value.rank is not None and value.rank <= 1 for value in node.outputs)
        return (
            small
            and all(t is not None and t in (BOOL, INT32, INT64) for t in dtypes)
            and node.op_type != "Range"
        )

    values = set(captures)
    list(_descendants(graph, operators, values, starts, gives_indices))
    return values


def _descendants(
    graph: Graph,
    operators: Registry,
    values: set[Value],
    starts: Callable[[Node], bool],
    admits: Callable[[Node], bool],
) -> Iterator[Node]:
    """The starting nodes and those that read only their results and constants, added to `values`."""
    for node in graph.nodes:
        computed = [value for value in node.operands if value.constant is None]
        follows = computed and values.issuperset(computed)
        is_pure = not operators[node].random and not node.subgraphs
        if is_pure and (starts(node) or follows) and admits(node):
            values.update(node.outputs)
            yield node
