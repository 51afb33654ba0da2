"""Chooses the kernel for a node. Importing this loads LLVM, and numba only if code is missing."""

from tenserve_engine.ir import Node
from tenserve_engine.kernels import (  # noqa: F401 (importing them declares their kernels)
    attention,
    blocks,
    convolutions,
    decoder_attention,
    elementwise,
    pooling,
    products,
    quantized,
    recurrent,
    resizing,
    rotary,
    rows,
    trees,
    views,
)
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.registry import OFFERS, Request
from tenserve_engine.ops import Registry
from tenserve_engine.storage.cache import Cache


def select_kernel(node: Node, operators: Registry, cache: Cache) -> Kernel | None:
    operator = operators[node]
    if operators.is_custom(node):
        return None
    for offer in OFFERS.get((node.domain, node.op_type), ()):
        request = Request(node, operator.defaults | node.attributes, operator.bind(node), cache)
        if kernel := offer(request):
            return kernel
    return None
