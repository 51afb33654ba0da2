"""Kernels for softmax and normalization along one axis."""

from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.packing import per_column
from tenserve_engine.kernels.normalization.job import NORMALIZE, SOFTMAX, RowsJob
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.registry import FUSED

_COST_PER_ELEMENT = 16


@lru_cache(maxsize=JOBS_KEPT)
def _job(
    threads: int,
    size: int,
    columns: int,
    stride: int,
    epsilon: float = 0.0,
    centered: int = 0,
    keeps_subnormals: bool = False,
) -> RowsJob:
    rows = size // columns
    task_rows = ceil_divide(rows, wanted_tasks(size * _COST_PER_ELEMENT, threads))
    return RowsJob(
        tasks=ceil_divide(rows, task_rows),
        cost=size * _COST_PER_ELEMENT,
        keeps_subnormals=keeps_subnormals,
        rows=rows,
        columns=columns,
        row_stride=stride,
        task_rows=task_rows,
        epsilon=epsilon,
        centered=centered,
    )


@kernel("Softmax")
def softmax(site: KernelSite) -> Kernel:
    code, copier, fallback = site.link(SOFTMAX), Copier(site), site.fallback
    axis, is_one_axis = site["axis"], site.node.version >= 13

    def normalize(launcher: Launcher, x: Array) -> Array:
        if not x.size or not x.ndim:
            return fallback(launcher, "the input is empty or a scalar", x)
        is_last = axis in (-1, x.ndim - 1)
        # After a convolution, the channels are innermost in memory though not last in the shape.
        is_innermost = is_one_axis and -x.ndim <= axis < x.ndim and x.strides[axis] == 4
        if not is_last and not is_innermost:
            return fallback(launcher, "the axis is neither last nor innermost in memory", x)
        x = x if is_last else np.moveaxis(x, axis, -1)
        (rows, stride), out = copier.rows(launcher, x), launcher.empty(x.shape)
        # A logarithm often follows, which would turn a flushed probability into infinity.
        job = _job(launcher.threads, x.size, x.shape[-1], stride, keeps_subnormals=True)
        launcher.launch(code, job, x=rows, out=out)
        return out if is_last else np.moveaxis(out, -1, axis)

    return Kernel(normalize, site.node.inputs)


@kernel("Normalize", domain=FUSED)
def layer_norm(site: KernelSite) -> Kernel | Decline:
    shape = site.node.operands[0].shape
    columns = shape[-1] if shape else None
    if not isinstance(columns, int) or not columns:
        return Decline("the size of the last axis is not a known number above 0")
    if not site.is_fixed(1, 2):
        return Decline("the scale or the bias is not a constant")
    code, copier = site.link(NORMALIZE), Copier(site)
    scale = per_column(site.constant(1), columns, 1)
    bias = per_column(site.constant(2), columns)
    fallback, details = site.fallback, (site["epsilon"], site["centered"])

    def normalize(launcher: Launcher, x: Array) -> Array:
        if not x.size or x.shape[-1:] != (columns,):
            return fallback(launcher, "the input is empty or has another width", x, scale, bias)
        (rows, stride), out = copier.rows(launcher, x), launcher.empty(x.shape)
        job = _job(launcher.threads, x.size, columns, stride, *details)
        launcher.launch(code, job, x=rows, scale=scale, bias=bias, out=out)
        return out

    name = "layer_norm" if site["centered"] else "rms_norm"
    return Kernel(normalize, site.node.inputs[:1], name=f"normalization.{name}")
