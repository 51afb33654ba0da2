"""Dense layers and convolutions of uint8 activations with packed int8 weights."""

from collections.abc import Callable

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import (
    Bytes,
    Floats,
    Int32s,
    as_floats,
    as_int32s,
    as_table,
)
from tenserve_engine.device.jit.tracing import (
    INT32,
    Term,
    traced,
)
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES
from tenserve_engine.kernels.gemm.native.taps import locate_taps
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
            locate_taps(job, first, rows, source, padding, table)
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
