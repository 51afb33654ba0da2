"""Kernels for softmax and normalization along one axis."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import RowsJob
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier
from tenserve_engine.kernels.gemm.packing import per_column
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.registry import FUSED

_COST_PER_ELEMENT = 16


@lru_cache(maxsize=PLANS_KEPT)
def _job(
    threads: int, size: int, columns: int, stride: int, epsilon: float = 0.0, centered: int = 0
) -> RowsJob:
    rows = size // columns
    task_rows = ceil_divide(rows, wanted_tasks(size * _COST_PER_ELEMENT, threads))
    return RowsJob(
        tasks=ceil_divide(rows, task_rows),
        cost=size * _COST_PER_ELEMENT,
        rows=rows,
        columns=columns,
        row_stride=stride,
        task_rows=task_rows,
        epsilon=epsilon,
        centered=centered,
    )


@kernel("Softmax")
def softmax(request: Request) -> Kernel | None:
    if request.node.outputs[0].dtype != FLOAT32:
        return None
    code, copier, reference = (
        request.code("kernels.normalization.native.softmax"),
        Copier(request),
        request.reference,
    )
    axis, is_one_axis = request["axis"], request.node.version >= 13

    def normalize(x: Array) -> Array:
        is_last = axis in (-1, x.ndim - 1)
        # After a convolution, the channels are innermost in memory though not last in the shape.
        is_innermost = is_one_axis and -x.ndim <= axis < x.ndim and x.strides[axis] == 4
        if not x.size or not x.ndim or not (is_last or is_innermost):
            return reference(x)
        workspace, x = current.get(), x if is_last else np.moveaxis(x, axis, -1)
        (rows, stride), out = copier.rows(workspace, x), workspace.empty(x.shape)
        workspace.launch(code, _job(workspace.threads, x.size, x.shape[-1], stride), rows, out)
        return out if is_last else np.moveaxis(out, -1, axis)

    return Kernel(normalize, request.node.inputs)


@kernel("Normalize", domain=FUSED)
def normalization(request: Request) -> Kernel | None:
    shape = request.node.operands[0].shape
    columns = shape[-1] if shape else None
    if not isinstance(columns, int) or not columns or not request.is_fixed(1, 2):
        return None
    code, copier = request.code("kernels.normalization.native.normalize"), Copier(request)
    scale = per_column(request.constant(1), columns, 1)
    bias = per_column(request.constant(2), columns)
    reference, details = request.reference, (request["epsilon"], request["centered"])

    def normalize(x: Array) -> Array:
        if not x.size or x.shape[-1:] != (columns,):
            return reference(x, scale, bias)
        workspace = current.get()
        (rows, stride), out = copier.rows(workspace, x), workspace.empty(x.shape)
        job = _job(workspace.threads, x.size, columns, stride, *details)
        workspace.launch(code, job, rows, scale, bias, out)
        return out

    return Kernel(normalize, request.node.inputs[:1])
