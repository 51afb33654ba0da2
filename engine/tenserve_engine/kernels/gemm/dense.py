"""Kernels for dense layers and for products of two computed matrices."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from tenserve_engine.device.routine import Job, MatricesJob
from tenserve_engine.device.target import PANEL
from tenserve_engine.device.workspace import Workspace, current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier, Layout, steps_over
from tenserve_engine.kernels.gemm.job import dense_job
from tenserve_engine.kernels.gemm.packing import NO_ACTIVATION, Activation, packed, per_column
from tenserve_engine.kernels.partition import cut_product, wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.fused.products import check_depth, finish
from tenserve_engine.ops.registry import FUSED


class PackedProduct:
    """Rows times packed weights, then the bias, residual and activation."""

    def __init__(
        self, request: Request, routine: str, panels: Array, columns: int, bias: Array | None
    ) -> None:
        self._code, self._copier = request.code(routine), Copier(request)
        self._panels, self._columns = panels, columns
        self._bias = None if bias is None else per_column(bias, columns)
        self._formula = request.attributes.get("activation")
        self._activation = Activation.of(self._formula)

    def over_rows(self, depth: int) -> Callable[[Array, Array | None], Array]:
        """The function of a float input and a residual."""

        def multiply(x: Array, residual: Array | None) -> Array:
            check_depth(x, depth)
            workspace = current.get()
            rows, stride = self._copier.rows(workspace, x)
            return self.multiply(workspace, rows, stride, x.shape[:-1], residual)

        return multiply

    def multiply(
        self,
        workspace: Workspace,
        rows: Array,
        stride: int,
        leading: Ints,
        residual: Array | None,
        scales: Array | None = None,
    ) -> Array:
        out, activation = workspace.empty((*leading, self._columns)), self._activation
        if residual is not None:
            if residual.shape != out.shape:
                self._launch(workspace, rows, stride, scales, None, NO_ACTIVATION, out)
                workspace.settle()
                return finish(out, residual, self._formula)
            residual = self._copier.dense(workspace, residual)
        self._launch(workspace, rows, stride, scales, residual, activation, out)
        return out

    def _launch(
        self,
        workspace: Workspace,
        rows: Array,
        stride: int,
        scales: Array | None,
        residual: Array | None,
        activation: Activation,
        out: Array,
    ) -> None:
        if count := out.size // self._columns:
            job = self._job(workspace.threads, count, stride, activation.bounds)
            weights = self._panels, None, scales, self._bias
            workspace.launch(self._code, job, rows, *weights, residual, activation.program, out)

    def _job(self, threads: int, rows: int, stride: int, bounds: tuple[float, float]) -> Job:
        return dense_job(threads, rows, stride, self._panels.shape[1], self._columns, bounds)


@kernel("Linear", domain=FUSED)
def linear(request: Request) -> Kernel | None:
    weight = request.constant(1)
    if weight is None or not weight.size or not request.is_fixed(2):
        return None
    depth, columns = weight.shape
    panels = packed(request, "matrix", [weight], lambda: weight)
    product = PackedProduct(
        request, "kernels.gemm.native.product.floats", panels, columns, request.constant(2)
    )
    return Kernel(product.over_rows(depth), [request.input(0), request.input(3)])


@kernel("MatMul")
def matrices(request: Request) -> Kernel | None:
    if request.node.outputs[0].dtype != FLOAT32:
        return None
    code, copier, reference = (
        request.code("kernels.gemm.native.product.matrices"),
        Copier(request),
        request.reference,
    )

    def multiply(a: Array, b: Array) -> Array:
        if min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2] and a.size and b.size:
            workspace = current.get()
            rows = copier.with_adjacent_columns(workspace, a)
            plan = _plan(workspace.threads, (rows.shape, rows.strides), (b.shape, b.strides))
            if plan:
                shape, job, strides = plan
                out = workspace.empty(shape)
                workspace.launch(code, job, strides, rows, b, out)
                return out
        return reference(a, b)

    return Kernel(multiply, request.node.inputs)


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


@lru_cache(maxsize=PLANS_KEPT)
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
        scratch=depth * PANEL + 2 * task_rows,
        inner_count=inner,
        rows=rows,
        depth=depth,
        columns=columns,
        task_rows=task_rows,
        task_panels=task_panels,
    )
    return (*stack, rows, columns), job, np.array(strides, np.int64)
