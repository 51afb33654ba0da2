"""Block-quantized weights in the order that their kernels read them."""

from collections.abc import Sequence

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Array
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.ops.fused.products import BlockLinear
from tenserve_engine.ops.microsoft.block_quantized import BlockWeights


def constant_weights(site: KernelSite) -> tuple[BlockWeights, list[Array]] | Decline:
    """The weights of a `BlockLinear`, and the constants that they are made from."""
    operator, codes, scales = site.numpy_function, site.constant(1), site.constant(2)
    assert isinstance(operator, BlockLinear)
    if codes is None or scales is None or not site.is_fixed(3, 4):
        return Decline("the weight, its scales, its zero points or the bias is not a constant")
    sources = [array for array in (codes, scales, site.constant(3)) if array is not None]
    return operator.product.weights(*sources), sources


def lines_of(weights: BlockWeights, header: Sequence[Array]) -> Array:
    """32-bit words as [line, column]. Each block has its `header` of floats and then its levels."""
    floats = np.stack(header, -1, dtype=np.float32)
    words = np.ascontiguousarray(weights.packed).view("<u4").reshape(*floats.shape[:2], -1)
    return np.concatenate([floats.view(np.uint32), words], -1).reshape(len(floats), -1).T
