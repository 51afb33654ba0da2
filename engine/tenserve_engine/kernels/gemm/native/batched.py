"""Products of two stacks of matrices. Each task packs the panels that it needs."""

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Floats, Ints, as_table
from tenserve_engine.device.target import PANEL
from tenserve_engine.kernels.gemm.job import MATRICES, MatricesJob
from tenserve_engine.kernels.gemm.native.product import multiply_plainly, pack_panel


@implements(MATRICES)
def matrices(
    job: MatricesJob, task: int, scratch: Floats, strides: Ints, a: Floats, b: Floats, out: Floats
) -> None:
    """`strides` has four for each of `a` and `b`: two over the stack, then rows and columns."""
    ranges = (job.columns + job.task_panels * PANEL - 1) // (job.task_panels * PANEL)
    blocks = (job.rows + job.task_rows - 1) // job.task_rows
    item = task // (ranges * blocks)
    outer, inner = item // job.inner_count, item % job.inner_count
    first = task // ranges % blocks * job.task_rows
    rows = min(job.task_rows, job.rows - first)
    panel, table = scratch + job.panel, as_table(scratch + job.table)
    for row in range(rows):
        table[row] = a + outer * strides[0] + inner * strides[1] + (first + row) * strides[2]
    right = b + outer * strides[4] + inner * strides[5]
    start = task % ranges * job.task_panels * PANEL
    for column in range(start, min(start + job.task_panels * PANEL, job.columns), PANEL):
        columns = min(PANEL, job.columns - column)
        pack_panel(job.depth, columns, right + column * strides[7], strides[6], strides[7], panel)
        corner = out + (item * job.rows + first) * job.columns + column
        multiply_plainly(
            rows, columns, table, 0, job.depth, panel, PANEL, panel, corner, job.columns
        )
