"""The kernel that looks up rows of a block-quantized table, as a decoder's embedding does."""

from functools import lru_cache

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import INT64, UINT8
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.nbits.job import LOOK_UP, LookupJob
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.registry import MICROSOFT

_ELEMENT_COST = 32


@kernel("GatherBlockQuantized", domain=MICROSOFT, float32=(2,))
def lookup(site: KernelSite) -> Kernel | Decline:
    codes, scales, zero_points = map(site.constant, (0, 2, 3))
    if codes is None or scales is None or not site.is_fixed(3):
        return Decline("its table is not a constant")
    if site.node.operands[1].dtype != INT64:
        return Decline("its indices are not int64")
    by_rows = codes.ndim == 2 and (site["gather_axis"] % 2, site["quantize_axis"] % 2) == (0, 1)
    if not by_rows or codes.dtype != UINT8 or not codes.size or site["block_size"] < 1:
        return Decline("its table is not rows of packed bytes")
    bits, block_size, fields = site["bits"], site["block_size"], 8 // site["bits"]
    height, width = len(codes), codes.shape[1] * fields
    blocks = ceil_divide(width, block_size)
    fits = scales.shape == (height, blocks)
    if zero_points is not None:
        fits &= (zero_points.dtype, zero_points.shape) == (UINT8, (height, -(-blocks // fields)))
    tables = {"codes": codes, "scales": scales, "zero_points": zero_points}
    if not fits or not all(x is None or x.flags.c_contiguous for x in tables.values()):
        return Decline("its scales or zero points are laid out unusually")
    code, fallback = site.link(LOOK_UP), site.fallback

    def look_up(launcher: Launcher, indices: Array) -> Array:
        if not indices.flags.c_contiguous or not indices.size:
            reason = "the indices are empty or not adjacent"
            return fallback(launcher, reason, codes, indices, scales, zero_points)
        out = launcher.empty((*indices.shape, width))
        job = _job(launcher.threads, indices.size, height, width, bits, block_size)
        launcher.launch(code, job, indices=indices, **tables, out=out)
        return out

    return Kernel(look_up, [site.input(1)])


@lru_cache(maxsize=JOBS_KEPT)
def _job(threads: int, rows: int, height: int, width: int, bits: int, block_size: int) -> LookupJob:
    cost = rows * width * _ELEMENT_COST
    task_rows = ceil_divide(rows, wanted_tasks(cost, threads))
    return LookupJob(
        tasks=ceil_divide(rows, task_rows),
        cost=cost,
        rows=rows,
        task_rows=task_rows,
        height=height,
        width=width,
        bits=bits,
        block_size=block_size,
        blocks=ceil_divide(width, block_size),
    )
