"""Kernels for exact 8-bit products. Less their zero points, both operands fit in int16."""

from functools import lru_cache

from tenserve_engine.device.routine import FlatJob
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, UINT8
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel

_COST_PER_ELEMENT = 6


@lru_cache(maxsize=PLANS_KEPT)
def _flat_job(threads: int, size: int, signed: bool = False) -> FlatJob:
    share = round_up(ceil_divide(size, wanted_tasks(size * _COST_PER_ELEMENT, threads)), 64)
    return FlatJob(
        tasks=ceil_divide(size, share),
        cost=size * _COST_PER_ELEMENT,
        size=size,
        task_size=share,
        signed=signed,
    )


@kernel("DynamicQuantizeLinear")
def dynamic_quantization(request: Request) -> Kernel | None:
    if request.node.operands[0].dtype != FLOAT32:
        return None
    find_extremes, to_uint8 = (
        request.code("kernels.int8.native.extremes"),
        request.code("kernels.int8.native.to_uint8"),
    )
    copier, reference = Copier(request), request.reference

    def quantize(x: Array) -> tuple[Array, ...]:
        if not x.size:
            return tuple(reference(x))
        workspace = current.get()
        x, job = copier.dense(workspace, x), _flat_job(workspace.threads, x.size)
        extremes, out = workspace.empty((job.tasks, 2)), workspace.empty(x.shape, UINT8)
        scale, zero_point = workspace.empty(()), workspace.empty((), UINT8)
        workspace.launch(find_extremes, job, x, extremes)
        workspace.launch(to_uint8, job, x, extremes, out, scale, zero_point)
        return out, scale, zero_point

    return Kernel(quantize, request.node.inputs)
