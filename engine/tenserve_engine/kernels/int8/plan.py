"""The kernel for dynamic quantization."""

from functools import lru_cache

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import UINT8
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.int8.job import EXTREMES, TO_UINT8, FlatJob
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel

_COST_PER_ELEMENT = 6


@lru_cache(maxsize=JOBS_KEPT)
def _flat_job(threads: int, size: int) -> FlatJob:
    share = round_up(ceil_divide(size, wanted_tasks(size * _COST_PER_ELEMENT, threads)), 64)
    return FlatJob(
        tasks=ceil_divide(size, share),
        cost=size * _COST_PER_ELEMENT,
        keeps_subnormals=True,  # A scale of 0 would lose every value.
        size=size,
        task_size=share,
    )


@kernel("DynamicQuantizeLinear")
def dynamic_quantize(site: KernelSite) -> Kernel:
    find_extremes, to_uint8 = site.link(EXTREMES), site.link(TO_UINT8)
    copier, fallback = Copier(site), site.fallback

    def quantize(launcher: Launcher, x: Array) -> tuple[Array, ...]:
        if not x.size:
            return tuple(fallback(launcher, "the input is empty", x))
        x, job = copier.dense(launcher, x), _flat_job(launcher.threads, x.size)
        extremes, out = launcher.empty((job.tasks, 2)), launcher.empty(x.shape, UINT8)
        scale, zero = launcher.empty(()), launcher.empty((), UINT8)
        launcher.launch(find_extremes, job, x=x, out=extremes)
        launcher.launch(to_uint8, job, x=x, parts=extremes, out=out, scale=scale, zero_point=zero)
        return out, scale, zero

    return Kernel(quantize, site.node.inputs)
