"""Dense layers and convolutions of uint8 activations with packed int8 weights."""

from collections.abc import Callable

from llvmlite import ir

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import (
    Bytes,
    Floats,
    Int32s,
    Table,
    as_floats,
    as_int32s,
    as_table,
)
from tenserve_engine.device.jit.tracing import (
    INT32,
    INT64,
    Term,
    Variable,
    builder,
    loop,
    shaped,
    traced,
)
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES
from tenserve_engine.kernels.int8.job import (
    HEADER_SIZE,
    PRODUCT,
    WIDTH,
    Header,
    ProductJob,
)
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.native.epilogue import finish
from tenserve_engine.kernels.int8.native.overflows import list_overflows
from tenserve_engine.kernels.int8.native.tile import MULTIPLY


@traced
def _subtract_multiple(sums: Term, constants: Term, factor: Term) -> None:
    for column in range(0, WIDTH, LANES):
        place = Span(column)
        multiple = place.load(constants) * factor.converted("trunc", INT32)
        place.store(sums, place.load(sums) - multiple)


@traced
def point_along(count: Term, first: Term, stride: Term, table: Term) -> None:
    """Fill `count` entries of a table with addresses that are `stride` words apart.

    It writes whole vectors, so entries must be filled in order, and the table needs room to spare.
    """
    lanes, step = LANES // 2, stride * 4
    offsets = Term(ir.Constant(shaped(INT64, lanes), list(range(lanes)))) * step
    addresses = Variable(offsets + Term(builder().ptrtoint(first.value, INT64)))
    entries = Term(builder().bitcast(table.value, INT64.as_pointer()))
    with loop(0, count, lanes) as index:
        Span(index, lanes).store(entries, addresses.now)
        addresses.now += step * lanes


@inlined
def _locate_taps(
    job: ProductJob, first: int, rows: int, x: Floats, padding: Floats, table: Table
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


@inlined
def fill_padding(job: ProductJob, zero_point: int, words: int, scratch: Floats) -> Floats:
    padding = as_int32s(scratch + job.padding)
    for word in range(words):
        padding[word] = zero_point * 0x01010101
    return as_floats(padding)


def _product_routine(microkernel: Microkernel) -> Callable[..., None]:
    multiply, saturates = MULTIPLY[microkernel], bool(microkernel.saturating)

    @implements(PRODUCT[microkernel])
    def product(
        job: ProductJob,
        task: int,
        scratch: Floats,
        x: Bytes,
        x_zero: Bytes,
        x_scale: Floats,
        panels: Int32s,
        activation: Floats,
        float_residual: Floats,
        floats: Floats,
        level_residual: Bytes,
        levels: Bytes,
    ) -> None:
        width = job.out_channels // job.groups
        group_panels = (width + WIDTH - 1) // WIDTH
        ranges = (group_panels + job.task_panels - 1) // job.task_panels
        group, first_panel = task // ranges % job.groups, task % ranges * job.task_panels
        last_panel = min(first_panel + job.task_panels, group_panels)
        start = task // (ranges * job.groups) * job.task_blocks * job.block_rows
        stop = job.images * job.out_height * job.out_width
        stop = min(stop, start + job.task_blocks * job.block_rows)
        panel_size = HEADER_SIZE + job.taps * job.words * WIDTH
        source, table = as_floats(x) + group * job.words, as_table(scratch + job.table)
        sums, row_sums = as_int32s(scratch + job.sums), as_int32s(scratch + job.row_sums)
        shared_zero = 0 if job.has_row_grids else x_zero[0] ^ job.sign_flip
        padding = fill_padding(job, shared_zero, job.words, scratch)
        listed = as_int32s(scratch + job.overflows)
        listed[1] = 2

        for first in range(start, stop, max(job.block_rows, 1)):
            rows, zeros = min(job.block_rows, stop - first), x_zero + first * job.has_row_grids
            _locate_taps(job, first, rows, source, padding, table)
            if saturates:
                list_overflows(job, rows, table, zeros[0] ^ job.sign_flip, listed)
            overflows = listed if saturates and listed[1] else as_int32s(0)
            if job.has_weight_zeros:
                ones = panels + job.groups * group_panels * panel_size
                multiply(rows, 1, table, job.taps, job.words, ones, 0, overflows, row_sums)

            for index in range(first_panel, last_panel):
                panel = panels + (group * group_panels + index) * panel_size
                columns = min(WIDTH, width - index * WIDTH)
                multiply(
                    rows, columns, table, job.taps, job.words, panel, shared_zero, overflows, sums
                )
                for row in range(rows if job.has_weight_zeros else 0):
                    weight_zeros = panel + Header.ZERO_POINT.value * WIDTH
                    _subtract_multiple(sums + row * WIDTH, weight_zeros, row_sums[row * WIDTH])
                for row in range(rows if job.has_row_grids else 0):
                    weight_sums = panel + Header.CENTERED_SUM.value * WIDTH
                    _subtract_multiple(sums + row * WIDTH, weight_sums, zeros[row] ^ job.sign_flip)
                finish(
                    job, first, rows, group * width + index * WIDTH, columns, scratch, sums, panel,
                    x_scale, activation, float_residual, floats, level_residual, levels,
                )  # fmt: skip

    return product


ROUTINES = [_product_routine(microkernel) for microkernel in PRODUCT]
