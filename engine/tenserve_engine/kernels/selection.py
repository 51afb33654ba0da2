"""Chooses the kernel for a node. Importing this loads LLVM, and numba only if code is missing."""

from functools import partial

from tenserve_engine.decline import Decline
from tenserve_engine.device.device import default_device
from tenserve_engine.device.linker import Compiler, KernelsUnavailable
from tenserve_engine.ir import Node
from tenserve_engine.kernels import (  # noqa: F401 (importing a family declares its kernels)
    attention,
    conv,
    elementwise,
    gemm,
    int8,
    nbits,
    normalization,
    recurrent,
    resize,
    trees,
    views,
)
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.registry import OFFERS, KernelSite
from tenserve_engine.ops import Registry
from tenserve_engine.storage.cache import Cache


def select_kernel(
    node: Node, operators: Registry, cache: Cache, compiler: Compiler | None = None
) -> Kernel | Decline:
    """The first kernel that takes the node, or the last one's reason for declining it."""
    if operators.is_custom(node):
        return Decline("it is a custom operator")
    operator = operators[node]
    address_of = partial(default_device().linker.address_of, cache=cache, compiler=compiler)
    answer: Kernel | Decline = Decline("no kernel implements this operator")
    for offer in OFFERS.get((node.domain, node.op_type), ()):
        attributes = operator.defaults | node.attributes
        try:
            answer = offer(KernelSite(node, attributes, operator.bind(node), cache, address_of))
        except KernelsUnavailable as error:
            answer = Decline(str(error))
        if isinstance(answer, Kernel):
            break
    return answer
