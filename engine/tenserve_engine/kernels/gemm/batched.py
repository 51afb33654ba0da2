"""The kernel for MatMul of two stacks of matrices that are both computed in the run."""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Region
from tenserve_engine.device.target import PANEL
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.job import MATRICES, MatricesJob
from tenserve_engine.kernels.partition import cut_product, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of, steps_over


@kernel("MatMul")
def batched(site: KernelSite) -> Kernel:
    code, copier, fallback = site.link(MATRICES), Copier(site), site.fallback

    def multiply(launcher: Launcher, a: Array, b: Array) -> Array:
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or not a.size or not b.size:
            return fallback(launcher, "an operand is a vector or empty, or the depths differ", a, b)
        rows = copier.with_adjacent_columns(launcher, a)
        plan = _plan(launcher.threads, layout_of(rows), layout_of(b))
        if plan is None:
            return fallback(launcher, "the stacks of matrices do not reduce to two axes", a, b)
        shape, job, strides = plan
        out = launcher.empty(shape)
        launcher.launch(code, job, strides=strides, a=rows, b=b, out=out)
        return out

    return Kernel(multiply, site.node.inputs)


def _stack_of(layouts: list[Layout]) -> tuple[Ints, Ints, list[Ints]] | None:
    """The stack that matrices broadcast to, that stack as two axes, and each one's four strides."""
    try:
        stack = np.broadcast_shapes(*(shape[:-2] for shape, _ in layouts))
    except ValueError:
        return None
    steps = [steps_over((*stack, 1, 1), layout) for layout in layouts]
    outer = [axis for axis, size in enumerate(stack[:-1]) if size > 1]
    for first, second in pairwise(outer):
        if any(own[first] != own[second] * stack[second] for own in steps):
            return None
    strides = [(own[outer[-1]] if outer else 0, *(0, *own)[-3:]) for own in steps]
    return stack, (math.prod(stack[:-1]), math.prod(stack[-1:])), strides


@lru_cache(maxsize=JOBS_KEPT)
def _plan(threads: int, a: Layout, b: Layout) -> tuple[Ints, MatricesJob, Array] | None:
    stacked = _stack_of([a, b])
    if stacked is None:
        return None
    stack, (outer, inner), strides = stacked
    (rows, depth), columns, count = a[0][-2:], b[0][-1], outer * inner
    wanted = wanted_tasks(cost := count * max(rows, 8) * depth * columns, threads)
    task_rows, task_panels = cut_product(
        rows, columns, min(depth, 1024), ceil_divide(wanted, count)
    )
    job = MatricesJob(
        tasks=count * ceil_divide(rows, task_rows) * ceil_divide(columns, task_panels * PANEL),
        cost=cost,
        panel=Region(depth * PANEL),
        table=Region(task_rows, POINTER),
        inner_count=inner,
        rows=rows,
        depth=depth,
        columns=columns,
        task_rows=task_rows,
        task_panels=task_panels,
    )
    return (*stack, rows, columns), job, np.array(strides, np.int64)
