"""The kernel for products with block-quantized weights."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import (
    FORMULA_SCRATCH,
    STREAMED_BLOCK_ROWS,
    BlockProductJob,
    Job,
)
from tenserve_engine.device.target import PANEL
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.partition import DEPTH_BLOCK, cut_product, even_share, wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.fused.products import BlockLinear
from tenserve_engine.ops.microsoft.block_quantized import BlockWeights
from tenserve_engine.ops.registry import FUSED

# Expanding a weight costs about as much as multiplying it by this many rows.
_EXPANSION_ROWS = 3


class _BlockProduct(PackedProduct):
    def __init__(self, request: Request, weights: BlockWeights, sources: list[Array]) -> None:
        bits, columns = weights.bits, len(weights.packed)
        recipe = f"{columns} columns of {bits}-bit blocks of {weights.block_size}"
        panels = packed(request, recipe, sources, lambda: _lines(weights))
        super().__init__(
            request, f"kernels.nbits.native.multiply_{bits}", panels, columns, request.constant(4)
        )
        self._sizes = weights.depth, columns, weights.block_size

    def _job(self, threads: int, rows: int, stride: int, bounds: tuple[float, float]) -> Job:
        return _block_job(threads, rows, stride, *self._sizes, bounds)


@kernel("BlockLinear", domain=FUSED)
def block_linear(request: Request) -> Kernel | None:
    operator, codes, scales = request.numpy_function, request.constant(1), request.constant(2)
    if not isinstance(operator, BlockLinear) or codes is None or scales is None:
        return None
    if not request.is_fixed(3, 4):
        return None
    sources = [array for array in (codes, scales, request.constant(3)) if array is not None]
    weights = operator.product.weights(*sources)
    product = _BlockProduct(request, weights, sources)
    return Kernel(product.over_rows(weights.depth), [request.input(0), request.input(5)])


def _lines(weights: BlockWeights) -> Array:
    """As [line, column], in the order that `native.blocks` describes."""
    scales = weights.scales
    header = np.stack([scales, -weights.zero_points * scales], -1, dtype=np.float32)
    words = np.ascontiguousarray(weights.packed).view("<u4").reshape(*scales.shape, -1)
    return np.concatenate([header.view(np.uint32), words], -1).reshape(len(scales), -1).T


@lru_cache(maxsize=PLANS_KEPT)
def _block_job(
    threads: int,
    rows: int,
    stride: int,
    depth: int,
    columns: int,
    block_size: int,
    bounds: tuple[float, float],
) -> BlockProductJob:
    blocks = ceil_divide(depth, block_size)
    is_few = rows <= STREAMED_BLOCK_ROWS
    at_once = blocks if is_few else even_share(blocks, DEPTH_BLOCK // block_size)
    cost = (rows + _EXPANSION_ROWS) * depth * columns
    cached_depth = min(at_once * block_size, DEPTH_BLOCK)
    task_rows, task_panels = cut_product(rows, columns, cached_depth, wanted_tasks(cost, threads))
    return BlockProductJob(
        tasks=ceil_divide(rows, task_rows) * ceil_divide(columns, task_panels * PANEL),
        cost=cost,
        scratch=FORMULA_SCRATCH + at_once * block_size * PANEL + 2 * task_rows,
        rows=rows,
        row_stride=stride,
        depth=depth,
        columns=columns,
        block_size=block_size,
        blocks=blocks,
        blocks_at_once=at_once,
        task_rows=task_rows,
        task_panels=task_panels,
        low=bounds[0],
        high=bounds[1],
    )
