"""Kernels for exact 8-bit products. Less their zero points, both operands fit in int16."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import FlatJob
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT16, UINT8
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.fused.products import check_depth
from tenserve_engine.ops.registry import FUSED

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


def _pairs(weight: Array, zero_point: Array) -> Array:
    """Each int32 holds the centred weights of two successive depths."""
    depth, columns = weight.shape
    centred = np.zeros((round_up(depth, 2), columns), np.int16)
    np.subtract(weight, zero_point, out=centred[:depth], dtype=np.int16)
    pairs = np.ascontiguousarray(centred.reshape(-1, 2, columns).swapaxes(1, 2))
    return pairs.view(np.int32)[..., 0]


@kernel("IntegerLinear", domain=FUSED)
def integer_linear(request: Request) -> Kernel | None:
    weight, weight_zero = request.constant(1), request.constant(3)
    if weight is None or not weight.size or not request.is_fixed(3, 5):
        return None
    depth, columns = weight.shape
    zero = np.zeros((), np.int16) if weight_zero is None else weight_zero
    panels = packed(request, "int16 pairs", [weight, zero], lambda: _pairs(weight, zero))
    product = PackedProduct(
        request, "kernels.gemm.native.product.integers", panels, columns, request.constant(5)
    )
    centre, copier = request.code("kernels.int8.native.centre"), Copier(request)

    def multiply(x: Array, zero_point: Array | None, scale: Array, residual: Array | None) -> Array:
        check_depth(x, depth)
        workspace, levels = current.get(), x
        if depth % 2 or not x.flags.c_contiguous:
            workspace.settle()
            levels = np.zeros((*x.shape[:-1], round_up(depth, 2)), x.dtype)
            levels[..., :depth] = x
        centred = workspace.empty(levels.shape, INT16)
        if x.size:
            job = _flat_job(workspace.threads, levels.size, x.dtype != UINT8)
            workspace.launch(centre, job, levels, zero_point, centred)
        scales = workspace.empty((columns,))
        copier.copy(workspace, scale, scales)
        stride = levels.shape[-1] // 2
        return product.multiply(workspace, centred, stride, x.shape[:-1], residual, scales)

    return Kernel(multiply, [request.input(position) for position in (0, 2, 4, 6)])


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
