"""Kernels that pool uint8 levels over one or two spatial axes."""

import math
from functools import lru_cache
from typing import Any

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, Routine
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import UINT8
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import channels_first, channels_last
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.int8.job import AVERAGE_POOL, MAX_POOL, PoolJob, rounding_fields
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, in_words
from tenserve_engine.ops.nn.windows import Geometry, Window
from tenserve_engine.ops.registry import FUSED

# The sum of this many levels fits in int32.
_MOST_SUMMED = 2**23


@kernel("MaxPool", float32=())
def max_pool(site: KernelSite) -> Kernel | Decline:
    if site.node.operands[0].dtype != UINT8 or len(site.node.outputs) > 1:
        return Decline("the input is not uint8, or it also returns indices")
    return _pool(site, MAX_POOL, {})


@kernel("QuantizedAveragePool", domain=FUSED, float32=())
def average_pool(site: KernelSite) -> Kernel:
    return _pool(site, AVERAGE_POOL, rounding_fields(site["levels"], term=site["term"]))


def _pool(site: KernelSite, routine: Routine, rounding: dict[str, Any]) -> Kernel:
    code, copier, fallback = site.link(routine), Copier(site, UINT8), site.fallback
    operator: Any = site.numpy_function
    window: Window = operator.window
    fields = rounding | {"counts_padding": bool(site.attributes.get("count_include_pad"))}

    def slide(launcher: Launcher, x: Array) -> Array:
        size = window.kernel_shape or x.shape[2:]
        if x.ndim not in (3, 4) or not x.size or math.prod(size) > _MOST_SUMMED:
            return fallback(launcher, "the input is empty, huge or not of 1 or 2 spatial axes", x)
        geometry = window.over(x.shape[2:], size)
        if 0 in geometry.windows:
            return fallback(launcher, "the output is empty", x)
        source = copier.with_adjacent_columns(launcher, channels_last(x))
        job = _job(launcher.threads, in_words(source), geometry, **fields)
        out = launcher.empty((len(x), job.out_height, job.out_width, job.out_channels), UINT8)
        launcher.launch(code, job, x=source, out=out)
        return channels_first(out, x.ndim)

    return Kernel(slide, site.node.inputs)


@lru_cache(maxsize=JOBS_KEPT)
def _job(threads: int, source: Layout, geometry: Geometry, **fields: Any) -> PoolJob:
    sweep = Sweep.of(source, geometry, source[0][-1], NO_ACTIVATION.bounds)
    cost, lines = sweep.pixels * sweep.taps * sweep.out_channels, source[0][0] * sweep.out[0]
    task_lines = ceil_divide(lines, wanted_tasks(cost, threads))
    bottom, right = (0, *geometry.after)[-2:]
    return PoolJob(
        tasks=ceil_divide(lines, task_lines),
        cost=cost,
        task_lines=task_lines,
        bottom=bottom,
        right=right,
        **sweep.job_fields(),
        **fields,
    )
