"""The kernel for Resize, on images with channels enough to fill a vector."""

import math
from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import ResampleJob
from tenserve_engine.device.target import LANES
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.nn.vision.resampling import Filter, Stretch
from tenserve_engine.ops.nn.vision.resize import Resize

_COST_PER_TAP = 4
_PLANS_KEPT = 128


@kernel("Resize")
def resizing(request: Request) -> Kernel | None:
    resize, inputs = request.numpy_function, request.node.inputs
    if not isinstance(resize, Resize) or resize.filter.crops:
        return None
    if request.node.outputs[0].dtype != FLOAT32:
        return None
    code = request.code("kernels.resize.native.along_axis")
    copier, reference = Copier(request), request.reference

    def resample(x: Array, *amounts: Array | None) -> Array:
        changed = [
            (axis, s) for axis, s in resize.stretches(x.shape, *amounts).items() if s.changes
        ]
        is_spatial = all(axis >= 2 and stretch.new for axis, stretch in changed)
        if not (changed and is_spatial and x.size and x.shape[1] >= LANES):
            return reference(x, *amounts)
        workspace = current.get()
        y = copier.dense(workspace, np.moveaxis(x, 1, -1))
        # Inner axes have the shortest runs, so they go first, while an enlarged image is small.
        for axis, stretch in sorted(changed, reverse=True):
            out = workspace.empty((*y.shape[: axis - 1], stretch.new, *y.shape[axis:]))
            job, *taps = _plan(workspace.threads, y.shape, axis - 1, resize.filter, stretch)
            workspace.launch(code, job, y, *taps, out)
            y = out
        return np.moveaxis(y, -1, 1)

    return Kernel(resample, inputs, inputs[1:])


@lru_cache(maxsize=_PLANS_KEPT)
def _plan(
    threads: int, shape: Ints, axis: int, method: Filter, stretch: Stretch
) -> tuple[ResampleJob, Array, Array]:
    pixels, weights, _ = method.taps(stretch, FLOAT32)
    weights = np.ones(pixels.shape, np.float32) if weights is None else weights
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    cost = outer * inner * pixels.size * _COST_PER_TAP
    task_rows = ceil_divide(outer * stretch.new, wanted_tasks(cost, threads))
    job = ResampleJob(
        tasks=ceil_divide(outer * stretch.new, task_rows),
        cost=cost,
        outer=outer,
        old=stretch.old,
        new=stretch.new,
        inner=inner,
        taps=len(pixels),
        task_rows=task_rows,
    )
    return job, np.ascontiguousarray(pixels.T, np.int64), weights.T.copy()
