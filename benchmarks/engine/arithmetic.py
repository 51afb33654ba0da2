"""The arithmetic that a model asks for, and the most that one core can do."""

import math
from collections.abc import Mapping
from pathlib import Path

import numba
import numpy as np

from benchmarks.engine.timing import seconds_of
from tenserve_engine.analysis.shapes import infer_shapes
from tenserve_engine.device.jit.tracing import Term, Variable, fma, fold, loop, splat, traced
from tenserve_engine.device.target import LANES
from tenserve_engine.formats import read_model
from tenserve_engine.ir import Dim, Node, TensorType
from tenserve_engine.ops import BUILT_IN

_CHAINS = 12


@traced
def _multiply_add(count: Term, factor: Term) -> Term:
    sums = [Variable(splat(factor + float(index))) for index in range(_CHAINS)]
    with loop(0, count):
        for total in sums:
            total.now = fma(total.now, factor, factor)
    return fold(sum((total.now for total in sums[1:]), sums[0].now), Term.__add__)


def peak_flops() -> float:
    """The best rate of float32 multiply-adds that touch no memory, counting each as two."""
    spin, count = numba.njit(lambda count, factor: _multiply_add(count, factor)), 10**6
    best = min(seconds_of(lambda: spin(count, 0.5)) for _ in range(200))
    return 2 * count * _CHAINS * LANES / best


def flops_of(path: Path, feed: Mapping[str, np.ndarray]) -> int | None:
    """Those of the file's products and convolutions; None if some depend on the data."""
    graph = read_model(path).graph
    for value in graph.inputs:
        value.type = TensorType(value.dtype, feed[value.name].shape)
    infer_shapes(graph, BUILT_IN)
    counts = [None if node.subgraphs else _multiply_adds(node) for node in graph.nodes]
    return 2 * sum(counts) if all(isinstance(count, int) for count in counts) else None


def _multiply_adds(node: Node) -> Dim | None:
    if not node.op_type.startswith(("Conv", "MatMul", "Gemm")):
        return 0
    shapes = [value.shape for value in (node.outputs[0], *node.operands[:2])]
    if None in shapes:
        return None
    out, x, weight = shapes
    if node.op_type in ("Conv", "ConvInteger"):
        return math.prod(out) * math.prod(weight[1:])
    if node.op_type == "ConvTranspose":
        return math.prod(x) * math.prod(weight[1:])
    return math.prod(out) * x[0 if node.attributes.get("transA") else -1]
