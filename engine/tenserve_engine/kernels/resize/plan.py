"""The kernel for Resize, on images with channels enough to fill a vector."""

import math
from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.target import LANES
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.resize.job import RESAMPLE, ResampleJob
from tenserve_engine.ops.nn.vision.resampling import Filter, Stretch
from tenserve_engine.ops.nn.vision.resize import Resize

_COST_PER_TAP = 4
_TABLES_KEPT = 128


@kernel("Resize", float32=[0])
def separable(site: KernelSite) -> Kernel | Decline:
    resize, inputs = site.numpy_function, site.node.inputs
    if not isinstance(resize, Resize):
        return Decline("it has the form of opset 10")
    if resize.filter.crops:
        return Decline("it crops")
    code = site.link(RESAMPLE)
    copier, fallback = Copier(site), site.fallback

    def resample(launcher: Launcher, x: Array, *amounts: Array | None) -> Array:
        changed = [
            (axis, s) for axis, s in resize.stretches(x.shape, *amounts).items() if s.changes
        ]
        is_spatial = all(axis >= 2 and stretch.new for axis, stretch in changed)
        if not (changed and is_spatial and x.size):
            return fallback(launcher, "it is not a change of an image's size", x, *amounts)
        if x.shape[1] < LANES:
            return fallback(launcher, f"the input has fewer than {LANES} channels", x, *amounts)
        y = copier.dense(launcher, np.moveaxis(x, 1, -1))
        # Inner axes have the shortest runs, so they go first, while an enlarged image is small.
        for axis, stretch in sorted(changed, reverse=True):
            out = launcher.empty((*y.shape[: axis - 1], stretch.new, *y.shape[axis:]))
            job, pixels, weights = _plan(
                launcher.threads, y.shape, axis - 1, resize.filter, stretch
            )
            launcher.launch(code, job, x=y, pixels=pixels, weights=weights, out=out)
            y = out
        return np.moveaxis(y, -1, 1)

    return Kernel(resample, inputs, inputs[1:])


@lru_cache(maxsize=_TABLES_KEPT)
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
