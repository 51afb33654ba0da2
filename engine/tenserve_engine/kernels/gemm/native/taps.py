"""Fills the table of addresses through which a product reads its rows, for any element type."""

from llvmlite import ir

from tenserve_engine.device.jit.compiler import inlined
from tenserve_engine.device.jit.pointers import Floats, Table
from tenserve_engine.device.jit.tracing import INT64, Term, Variable, builder, loop, shaped, traced
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES
from tenserve_engine.kernels.gemm.job import WindowJob


@traced
def point_along(count: Term, first: Term, stride: Term, table: Term) -> None:
    """Fill `count` entries of a table with addresses that are `stride` words apart.

    It writes whole vectors, so entries must be filled in order into a region from `tap_table`.
    """
    lanes, step = LANES // 2, stride * 4
    offsets = Term(ir.Constant(shaped(INT64, lanes), list(range(lanes)))) * step
    addresses = Variable(offsets + Term(builder().ptrtoint(first.value, INT64)))
    entries = Term(builder().bitcast(table.value, INT64.as_pointer()))
    with loop(0, count, lanes) as index:
        Span(index, lanes).store(entries, addresses.now)
        addresses.now += step * lanes


@inlined
def locate_taps(
    job: WindowJob, first: int, rows: int, x: Floats, padding: Floats, table: Table
) -> None:
    """Fill `table[tap, row]` with where each output pixel's window meets the input."""
    first_line, first_x = divmod(first, job.out_width)
    first_image, first_y = divmod(first_line, job.out_height)
    for tap_y in range(job.kernel_height):
        for tap_x in range(job.kernel_width):
            image, out_y, out_x, left = first_image, first_y, first_x, rows
            while left:
                count = min(left, job.out_width - out_x)
                y = out_y * job.step_y + tap_y * job.dilation_y - job.top
                at = out_x * job.step_x + tap_x * job.dilation_x - job.left
                if 0 <= y < job.height:
                    line = x + image * job.image_stride + y * job.line_stride
                    stride = job.step_x * job.pixel_stride
                    point_along(count, line + at * job.pixel_stride, stride, table)
                    start, stop = 0, count
                    while start < stop and at + start * job.step_x < 0:
                        table[start], start = padding, start + 1
                    while start < stop and at + (stop - 1) * job.step_x >= job.width:
                        table[stop - 1], stop = padding, stop - 1
                else:
                    point_along(count, padding, 0, table)
                table, left, out_x, out_y = table + count, left - count, 0, out_y + 1
                if out_y == job.out_height:
                    image, out_y = image + 1, 0
