"""A measure of a graph's arithmetic that needs no input: the weights that it multiplies by."""

from typing import NamedTuple

from tenserve_engine.ir import Graph, Node
from tenserve_engine.ops import Registry

_WORTH_COMPILING = 2**18
_TREE_NODES_WORTH_COMPILING = 2**10
_SERIAL_WORK = 2**24
_FEWEST_WEIGHTS = 2**10
# A convolution uses each weight once for every pixel.
_SLIDING_REUSE = 32


class Workload(NamedTuple):
    """What follows from the amount of a graph's arithmetic."""

    is_worth_compiling: bool
    """Kernels would gain enough to repay the wait for the compiler."""
    serial_elements: int
    """The number of input elements up to which a run is too small for BLAS to use threads."""

    @classmethod
    def of(cls, graph: Graph, operators: Registry) -> "Workload":
        nodes = list(graph.all_nodes())
        work = sum(weight_uses(node, operators) for node in nodes)
        tree_nodes = sum(len(node.attributes.get("nodes_featureids", ())) for node in nodes)
        is_worth_compiling = work >= _WORTH_COMPILING or tree_nodes >= _TREE_NODES_WORTH_COMPILING
        return cls(is_worth_compiling, _SERIAL_WORK // max(work, _FEWEST_WEIGHTS))


def weight_uses(node: Node, operators: Registry) -> int:
    """Roughly how many products the node takes with its weights, for one row of input."""
    operator = operators[node]
    if operator.looks_up:
        return 0
    weights = (value.constant for value in node.operands if value.constant is not None)
    reuse = _SLIDING_REUSE if operator.slides else 1
    return reuse * sum(weight.size for weight in weights if weight.ndim > 1)
