"""Chooses the kernel for a node. Importing this loads LLVM, and numba only if code is missing."""

# Importing a module declares its kernels.
import tenserve_engine.kernels.attention.grouped
import tenserve_engine.kernels.attention.plan
import tenserve_engine.kernels.attention.rotary
import tenserve_engine.kernels.conv.plan
import tenserve_engine.kernels.conv.pooling
import tenserve_engine.kernels.elementwise.plan
import tenserve_engine.kernels.gemm.dense
import tenserve_engine.kernels.int8.plan
import tenserve_engine.kernels.nbits.plan
import tenserve_engine.kernels.normalization.plan
import tenserve_engine.kernels.recurrent.plan
import tenserve_engine.kernels.resize.plan
import tenserve_engine.kernels.trees.plan
import tenserve_engine.kernels.views  # noqa: F401
from tenserve_engine.decline import Decline
from tenserve_engine.ir import Node
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.registry import OFFERS, Request
from tenserve_engine.ops import Registry
from tenserve_engine.storage.cache import Cache


def select_kernel(node: Node, operators: Registry, cache: Cache) -> Kernel | Decline:
    operator = operators[node]
    if operators.is_custom(node):
        return Decline("it is a custom operator")
    answer = None
    for offer in OFFERS.get((node.domain, node.op_type), ()):
        request = Request(node, operator.defaults | node.attributes, operator.bind(node), cache)
        if answer := offer(request):
            return answer
    return Decline("no kernel covers this node") if answer is None else answer
