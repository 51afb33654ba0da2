"""A measure of a graph's arithmetic that needs no input: the weights that it multiplies by."""

from collections.abc import Callable

from tenserve_engine.ir import Graph, Node
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.ops.registry import ML

_WORTH_COMPILING = 2**18
_SERIAL_WORK = 2**24
_FEWEST_WEIGHTS = 2**10
# A convolution uses each weight once for every pixel.
_CONVOLUTION_REUSE = 32
_TREE_NODES_WORTH_COMPILING = 2**10
# Their constants are tables, of which a run reads a few rows.
_LOOK_UPS = ("Gather", "Embed", "QEmbed", "RotaryEmbedding", "GroupQueryAttention")


class Workload:
    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.all_nodes())
        self._weights = max(sum(map(_weights_of, nodes)), _FEWEST_WEIGHTS)
        tree_nodes = sum(map(_tree_nodes_of, nodes))
        self.is_worth_compiling = (
            self._weights >= _WORTH_COMPILING or tree_nodes >= _TREE_NODES_WORTH_COMPILING
        )

    def is_serial(self, input_elements: int) -> bool:
        """Whether a run is too small for BLAS to use several threads."""
        return self._weights * input_elements <= _SERIAL_WORK


class KernelShare:
    """Chooses kernels, and notes how much of the arithmetic they take over."""

    def __init__(self, select: Callable[[Node], Kernel | None]) -> None:
        self._select = select
        self._compiled = self._left = 0

    def __call__(self, node: Node) -> Kernel | None:
        kernel = self._select(node)
        if kernel:
            self._compiled += _weights_of(node)
        else:
            self._left += _weights_of(node)
        return kernel

    @property
    def is_nearly_all(self) -> bool:
        return self._compiled > 10 * self._left


def _weights_of(node: Node) -> int:
    if node.op_type.startswith(_LOOK_UPS) or node.domain == ML:
        return 0
    weights = (value.constant for value in node.operands if value.constant is not None)
    reuse = _CONVOLUTION_REUSE if "Conv" in node.op_type else 1
    return reuse * sum(weight.size for weight in weights if weight.ndim > 1)


def _tree_nodes_of(node: Node) -> int:
    return len(node.attributes.get("nodes_featureids", ())) if node.domain == ML else 0
