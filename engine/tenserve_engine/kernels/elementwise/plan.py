"""The kernel for a chain of elementwise operators."""

import math
from functools import lru_cache

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.bytecode import needs_subnormals, program_of
from tenserve_engine.kernels.elementwise.job import EVALUATE, formula_inputs
from tenserve_engine.kernels.elementwise.traversal import Traversal, traversal
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of, memory_order, stored_like
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.ops.tensor.operands import unbroadcastable


@kernel("Formula", domain=FUSED)
def formula(site: KernelSite) -> Kernel:
    code, program = site.link(EVALUATE), program_of(site["formula"])
    keeps_subnormals = needs_subnormals(site["formula"])

    def evaluate(launcher: Launcher, *inputs: Array) -> Array:
        stored, axes, plan = _plan(launcher.threads, keeps_subnormals, *map(layout_of, inputs))
        out = launcher.empty(stored)
        if plan:
            operands = formula_inputs(inputs)
            launcher.launch(code, plan.job, program=program, layout=plan.table, out=out, **operands)
        return out.transpose(axes) if axes else out

    return Kernel(evaluate, site.node.inputs)


@lru_cache(maxsize=JOBS_KEPT)
def _plan(
    threads: int, keeps_subnormals: bool, *inputs: Layout
) -> tuple[Ints, Ints | None, Traversal | None]:
    shapes = [shape for shape, _ in inputs]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise unbroadcastable(*shapes) from None
    stored, axes = stored_like(shape, memory_order(shape, inputs))
    strides = tuple(4 * math.prod(stored[axis + 1 :]) for axis in axes)
    plan = None
    if all(shape):
        plan = traversal(threads, (shape, strides), *inputs, keeps_subnormals=keeps_subnormals)
    return stored, None if list(axes) == sorted(axes) else axes, plan
