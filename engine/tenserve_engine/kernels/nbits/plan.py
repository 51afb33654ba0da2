"""The kernel for products with block-quantized weights."""

from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Job, Region
from tenserve_engine.device.target import PANEL
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.nbits.job import BLOCK_PRODUCTS, STREAMED_BLOCK_ROWS, BlockProductJob
from tenserve_engine.kernels.partition import DEPTH_BLOCK, cut_product, even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.fused.products import BlockLinear
from tenserve_engine.ops.microsoft.block_quantized import BlockWeights
from tenserve_engine.ops.registry import FUSED

# Expanding a weight costs about as much as multiplying it by this many rows.
_EXPANSION_ROWS = 3


class _BlockProduct(PackedProduct):
    def __init__(self, site: KernelSite, weights: BlockWeights, sources: list[Array]) -> None:
        bits, columns = weights.bits, len(weights.packed)
        recipe = f"{columns} columns of {bits}-bit blocks of {weights.block_size}"
        panels = packed(site, recipe, sources, lambda: _lines(weights))
        super().__init__(site, BLOCK_PRODUCTS[bits], panels, columns, site.constant(4))
        self._sizes = weights.depth, columns, weights.block_size

    def _job(self, threads: int, rows: int, stride: int, bounds: tuple[float, float]) -> Job:
        return _block_job(threads, rows, stride, *self._sizes, bounds)


@kernel("BlockLinear", domain=FUSED, float32=(0, 2, 4, 5))
def dense(site: KernelSite) -> Kernel | Decline:
    operator, codes, scales = site.numpy_function, site.constant(1), site.constant(2)
    assert isinstance(operator, BlockLinear)
    if codes is None or scales is None or not site.is_fixed(3, 4):
        return Decline("the weight, its scales, its zero points or the bias is not a constant")
    sources = [array for array in (codes, scales, site.constant(3)) if array is not None]
    weights = operator.product.weights(*sources)
    product = _BlockProduct(site, weights, sources)
    return Kernel(product.over_rows(weights.depth), [site.input(0), site.input(5)])


def _lines(weights: BlockWeights) -> Array:
    """The weights as [line, column], in the order that `native` describes."""
    scales = weights.scales
    header = np.stack([scales, -weights.zero_points * scales], -1, dtype=np.float32)
    words = np.ascontiguousarray(weights.packed).view("<u4").reshape(*scales.shape, -1)
    return np.concatenate([header.view(np.uint32), words], -1).reshape(len(scales), -1).T


@lru_cache(maxsize=JOBS_KEPT)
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
        expanded=Region(at_once * block_size * PANEL),
        table=Region(task_rows, POINTER),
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
