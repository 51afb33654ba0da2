"""Dense layers and convolutions of uint8 activations with packed int8 weights."""

from collections.abc import Callable

from llvmlite import ir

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
    INT64,
    Term,
    Variable,
    builder,
    call,
    loop,
    repeated,
    term,
    traced,
    when,
)
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.device.target import LANES
from tenserve_engine.kernels.gemm.native.product import locate_taps
from tenserve_engine.kernels.int8.job import (
    HEADER_SIZE,
    OVERFLOW_SIZE,
    PRODUCT,
    WIDTH,
    Header,
    ProductJob,
)
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.native.epilogue import finish
from tenserve_engine.kernels.int8.native.tile import MULTIPLY, TOP_BITS

# With a zero point this high, about half of all activations have their top bit set.
_HIGH_ZERO_POINT = 96


@traced
def _list_high_words(job: ProductJob, rows: Term, table: Term, overflows: Term) -> None:
    """List the words with a byte above 127. After a ReLU they are rare, and only they can overflow.

    Once there are more than `most_overflows`, this counts no further.
    """
    count, most, words = Variable(0), job.most_overflows, term(job.words)

    def note(line: Term, row: Term, first_step: Term, span: Span) -> None:
        is_high = (span.load(line).bits_as(INT32) & TOP_BITS).equals(0) ^ 1
        mask = Term(builder().bitcast(is_high.value, ir.IntType(LANES))).converted("zext", INT64)
        with when((mask > 0) & (count.now < most + 1)):
            left = Variable(mask)
            with repeated(lambda: left.now > 0):
                lane = call("llvm.cttz.i64", INT64, left.now.value, ir.IntType(1)(1))
                word, entry = lane + span.offset, overflows + (count.now * OVERFLOW_SIZE + 1)
                entry[0] = row.converted("trunc", INT32)
                entry[1] = (first_step + word).converted("trunc", INT32)
                entry[2] = Term(builder().load((line + word).value, align=1)).bits_as(INT32)
                count.now += 1
                left.now &= left.now - 1

    with loop(0, job.taps) as tap, loop(0, rows) as row:
        line = table[tap * rows + row]
        for span in spans(words):
            note(line, row, tap * words, span)
    overflows[0] = count.now.converted("trunc", INT32)


@inlined
def _overflows_in(job: ProductJob, rows: int, zero_point: int, scratch: Floats) -> Int32s:
    """A block's list for a saturating tile, or null if the exact tile would be faster."""
    overflows = as_int32s(scratch + job.overflows)
    if not job.can_overflow:
        overflows[0] = 0
        return overflows
    if zero_point >= _HIGH_ZERO_POINT:
        return as_int32s(0)
    _list_high_words(job, rows, as_table(scratch + job.table), overflows)
    return overflows if overflows[0] <= job.most_overflows else as_int32s(0)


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
    multiply, saturates = MULTIPLY[microkernel], microkernel.saturating is not None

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
        padding = fill_padding(job, shared_zero, 0 if job.is_dense else job.words, scratch)

        for first in range(start, stop, max(job.block_rows, 1)):
            rows, zeros = min(job.block_rows, stop - first), x_zero + first * job.has_row_grids
            if job.is_dense:
                for row in range(rows):
                    table[row] = source + (first + row) * job.pixel_stride
            else:
                locate_taps(job, first, rows, source, padding, table)
            overflows = as_int32s(0)
            if saturates:
                overflows = _overflows_in(job, rows, zeros[0] ^ job.sign_flip, scratch)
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
