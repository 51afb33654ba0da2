"""Products with packed weights: dense layers and convolutions."""

import math

from tenserve_engine.device.jit.compiler import implements, inlined, routine
from tenserve_engine.device.jit.pointers import (
    Floats,
    Table,
    address_of,
    as_floats,
    as_table,
    offset_if_given,
)
from tenserve_engine.device.target import PANEL
from tenserve_engine.kernels.elementwise.native.copies import fill, gather
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.gemm.job import FLOAT_PRODUCT, ProductJob
from tenserve_engine.kernels.gemm.native.taps import locate_taps
from tenserve_engine.kernels.gemm.native.tile import multiply_floats, stream_floats


@implements(FLOAT_PRODUCT)
def multiply(
    job: ProductJob,
    task: int,
    scratch: Floats,
    x: Floats,
    panels: Floats,
    zeros: Floats,
    bias: Floats,
    residual: Floats,
    activation: Floats,
    out: Floats,
) -> None:
    """`panels` is [group, panel, tap, depth, PANEL]; `residual` is laid out like `out`.

    Taps that fall in the padding read `zeros`.
    """
    width = job.out_channels // job.groups
    group_panels = (width + PANEL - 1) // PANEL
    ranges = (group_panels + job.task_panels - 1) // job.task_panels
    group = task // ranges % job.groups
    first_panel = task % ranges * job.task_panels
    last_panel = min(first_panel + job.task_panels, group_panels)
    first = task // (ranges * job.groups) * job.task_rows
    rows = min(job.task_rows, job.images * job.out_height * job.out_width - first)
    taps = job.kernel_height * job.kernel_width
    panel_size = taps * job.depth * PANEL
    weights = panels + group * group_panels * panel_size
    corner = first * job.out_channels + group * width
    table, nothing = as_table(scratch + job.table), as_floats(0)
    locate_taps(job, first, rows, x + group * job.depth, zeros, table)

    unstreamed = first_panel
    while job.streamed and unstreamed + job.streamed <= min(last_panel, width // PANEL):
        sums = out + corner + unstreamed * PANEL
        stream_floats(
            rows, table, job.depth, weights + unstreamed * panel_size, sums, job.out_channels
        )
        unstreamed += job.streamed

    for tap in range(0, taps, max(job.tap_block, 1)):
        tap_count = min(job.tap_block, taps - tap)
        for offset in range(0, job.depth, max(job.depth_block, 1)):
            depth = min(job.depth_block, job.depth - offset)
            final = tap + tap_count == taps and offset + depth == job.depth
            block = weights + (tap * job.depth + offset) * PANEL
            following = block + first_panel * panel_size + tap_count * depth * PANEL
            for index in range(first_panel, last_panel):
                column, panel = index * PANEL, block + index * panel_size
                channel, summed = group * width + column, index < unstreamed
                resumes = summed or tap > 0 or offset > 0
                multiply_floats(
                    rows, min(PANEL, width - column),
                    table + tap * rows, rows, 0 if summed else tap_count, offset, depth,
                    panel, PANEL,
                    panel + panel_size if final or index + 1 < last_panel else following,
                    out + corner + column, job.out_channels, resumes,
                    offset_if_given(bias, channel) if final else nothing,
                    offset_if_given(residual, corner + column) if final else nothing,
                    job.low if final else -math.inf, job.high if final else math.inf,
                )  # fmt: skip
    if address_of(activation):
        columns = min(last_panel * PANEL, width) - first_panel * PANEL
        written = out + corner + first_panel * PANEL
        activate(activation, rows, columns, written, job.out_channels, scratch + job.registers)


@inlined
def multiply_plainly(
    rows: int,
    columns: int,
    table: Table,
    offset: int,
    depth: int,
    panel: Floats,
    panel_stride: int,
    ahead: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Multiply rows by one panel, with no bias, residual or clamp."""
    nothing = as_floats(0)
    multiply_floats(
        rows, columns, table, 0, 1, offset, depth, panel, panel_stride, ahead,
        out, out_stride, 0, nothing, nothing, -math.inf, math.inf,
    )  # fmt: skip


@routine
def pack_panel(
    depth: int, columns: int, source: Floats, row_stride: int, column_stride: int, panel: Floats
) -> None:
    """Copy a strided [depth, columns] block into one panel, filled out with zeros."""
    if columns < PANEL:
        fill(panel, depth * PANEL, 0.0)
    gather(depth, columns, source, row_stride, column_stride, panel, PANEL)
