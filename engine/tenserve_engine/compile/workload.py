"""A measure of a graph's arithmetic that needs no input: the weights that it multiplies by."""

from tenserve_engine.ir import Graph, Node
from tenserve_engine.ops import Registry

_WORTH_COMPILING = 2**18
_TREE_NODES_WORTH_COMPILING = 2**10
_SERIAL_WORK = 2**24
_FEWEST_WEIGHTS = 2**10
# A convolution uses each weight once for every pixel.
_SLIDING_REUSE = 32


def is_worth_compiling(graph: Graph, operators: Registry) -> bool:
    """Whether kernels would gain enough to repay the wait for the compiler."""
    tree_nodes = sum(len(node.attributes.get("nodes_featureids", ())) for node in graph.all_nodes())
    return _work(graph, operators) >= _WORTH_COMPILING or tree_nodes >= _TREE_NODES_WORTH_COMPILING


def most_serial_elements(graph: Graph, operators: Registry) -> int:
    """The number of input elements up to which a run is too small for BLAS to use threads."""
    return _SERIAL_WORK // max(_work(graph, operators), _FEWEST_WEIGHTS)


def weight_uses(node: Node, operators: Registry) -> int:
    """Roughly how many products the node takes with its weights, for one row of input."""
    operator = operators[node]
    if operator.looks_up:
        return 0
    weights = (value.constant for value in node.operands if value.constant is not None)
    reuse = _SLIDING_REUSE if operator.slides else 1
    return reuse * sum(weight.size for weight in weights if weight.ndim > 1)


def _work(graph: Graph, operators: Registry) -> int:
    return sum(weight_uses(node, operators) for node in graph.all_nodes())
