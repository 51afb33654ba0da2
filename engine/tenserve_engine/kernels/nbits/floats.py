"""The kernel for products of float32 inputs with weights that it expands as it goes."""

from functools import lru_cache

from tenserve_engine.decline import Decline
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Job, Region
from tenserve_engine.device.target import PANEL, TILE_ROWS
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.nbits.job import BLOCK_PRODUCTS, BlockProductJob
from tenserve_engine.kernels.nbits.weights import constant_weights, lines_of
from tenserve_engine.kernels.partition import DEPTH_BLOCK, cut_product, even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.registry import FUSED

# Expanding a weight costs about as much as multiplying it by this many rows.
_EXPANSION_ROWS = 3


class ExpandedProduct(PackedProduct):
    """`sizes` are the depth, the columns and the depth of a block."""

    def __init__(
        self, site: KernelSite, name: str, panels: Array, sizes: Ints, bias: Array | None
    ) -> None:
        depth, columns, block_size = sizes
        super().__init__(site, BLOCK_PRODUCTS[name], panels, columns, bias)
        block_lines = panels[0].size // PANEL // ceil_divide(depth, block_size)
        self._sizes = depth, columns, block_size, block_lines

    def _job(self, threads: int, rows: int, stride: int, bounds: tuple[float, float]) -> Job:
        return _block_job(threads, rows, stride, *self._sizes, bounds)


@kernel("BlockLinear", domain=FUSED, float32=(0, 2, 4, 5))
def float_inputs(site: KernelSite) -> Kernel | Decline:
    found = constant_weights(site)
    if isinstance(found, Decline):
        return found
    weights, sources = found
    sizes = weights.depth, len(weights.packed), weights.block_size

    def lines() -> Array:
        return lines_of(weights, [weights.scales, -weights.zero_points * weights.scales])

    panels = packed(site, f"{weights.bits}-bit blocks of sizes {sizes}", sources, lines)
    product = ExpandedProduct(site, f"uint{weights.bits}", panels, sizes, site.constant(4))
    return Kernel(product.over_rows(weights.depth), [site.input(0), site.input(5)])


@lru_cache(maxsize=JOBS_KEPT)
def _block_job(
    threads: int,
    rows: int,
    stride: int,
    depth: int,
    columns: int,
    block_size: int,
    block_lines: int,
    bounds: tuple[float, float],
) -> BlockProductJob:
    blocks = ceil_divide(depth, block_size)
    # Widening 16-bit floats is cheap enough to do twice.
    streams = rows <= TILE_ROWS * (2 if block_lines == 1 else 1) and depth % block_size == 0
    at_once = blocks if streams else even_share(blocks, DEPTH_BLOCK // block_size)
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
        block_lines=block_lines,
        blocks_at_once=at_once,
        streams=streams,
        task_rows=task_rows,
        task_panels=task_panels,
        low=bounds[0],
        high=bounds[1],
    )
