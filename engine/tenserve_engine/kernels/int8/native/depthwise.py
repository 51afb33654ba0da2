"""Depthwise convolution of uint8 activations.

A dot product sums neighbouring bytes, which in the input belong to different channels. So a block's
lines are first interleaved, until each word holds one channel from several lines of the window.
Padding goes in with them, and the microkernel then meets no edge.
"""

from collections.abc import Callable

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import (
    Bytes,
    Floats,
    Int32s,
    as_bytes,
    as_floats,
    as_int32s,
    as_table,
)
from tenserve_engine.device.jit.tracing import INT32, Term, loop, traced
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.kernels.gemm.native.taps import point_along
from tenserve_engine.kernels.int8.job import (
    DEPTHWISE,
    HEADER_SIZE,
    LINES_PER_WORD,
    WIDTH,
    ProductJob,
)
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.native.epilogue import finish
from tenserve_engine.kernels.int8.native.product import fill_padding
from tenserve_engine.kernels.int8.native.tile import CHANNELWISE


@traced
def _interleave(
    pixels: Term,
    channels: Term,
    a: Term,
    a_stride: Term,
    b: Term,
    b_stride: Term,
    c: Term,
    c_stride: Term,
    out: Term,
) -> None:
    lines = (a, a_stride), (b, b_stride), (c, c_stride)
    for span in spans(channels, 4):
        with loop(0, pixels) as pixel:
            low, middle, high = (
                span.load(line + pixel * stride).converted("zext", INT32) for line, stride in lines
            )
            words = low | (middle << 8) | (high << 16)
            Span(span.offset, span.lanes).store(out + pixel * WIDTH, words)


@traced
def _fill_pixels(start: Term, stop: Term, word: Term, out: Term) -> None:
    with loop(start, stop) as pixel:
        Span(pixel * WIDTH, WIDTH).store(out, word.converted("trunc", INT32))


@inlined
def _line(job: ProductJob, image: Bytes, y: int, padding: Bytes) -> tuple[Bytes, int]:
    """Where a line of the input starts, and the bytes from one of its pixels to the next."""
    if 0 <= y < job.height:
        return image + 4 * y * job.line_stride, 4 * job.pixel_stride
    return padding, 0


@inlined
def _gather_block(
    job: ProductJob,
    image: Bytes,
    out_y: int,
    lines: int,
    out_x: int,
    span: int,
    channels: int,
    scratch: Floats,
) -> None:
    """Fill `interleaved`, as [output line, group of the window's lines, pixel, WIDTH]."""
    padding, out = as_bytes(scratch + job.padding), as_int32s(scratch + job.interleaved)
    at = out_x * job.step_x - job.left
    start = min(max(-at, 0), span)
    stop = max(min(job.width - at, span), start)
    source, zeros = image + 4 * (at + start) * job.pixel_stride, as_int32s(padding)[0]
    for line in range(out_y, out_y + lines):
        for tap_y in range(0, job.kernel_height, LINES_PER_WORD):
            y = line * job.step_y + tap_y * job.dilation_y - job.top
            a, a_stride = _line(job, source, y, padding)
            b, b_stride = _line(job, source, y + job.dilation_y, padding)
            c, c_stride = _line(job, source, y + 2 * job.dilation_y, padding)
            inside = out + start * WIDTH
            _fill_pixels(0, start, zeros, out)
            _interleave(stop - start, channels, a, a_stride, b, b_stride, c, c_stride, inside)
            _fill_pixels(stop, span, zeros, out)
            out = out + span * WIDTH


@inlined
def _locate_taps(job: ProductJob, lines: int, width: int, span: int, scratch: Floats) -> None:
    """Point `table[tap, row]` into `interleaved`. Weights in several parts repeat the window."""
    table, pixels = as_table(scratch + job.table), scratch + job.interleaved
    groups = (job.kernel_height + LINES_PER_WORD - 1) // LINES_PER_WORD
    for _ in range(job.taps // (groups * job.kernel_width)):
        for group in range(groups):
            for tap_x in range(job.kernel_width):
                for line in range(lines):
                    first = (line * groups + group) * span + tap_x * job.dilation_x
                    point_along(width, pixels + first * WIDTH, job.step_x * WIDTH, table)
                    table = table + width


def _depthwise_routine(microkernel: Microkernel) -> Callable[..., None]:
    multiply = CHANNELWISE[microkernel]

    @implements(DEPTHWISE[microkernel])
    def depthwise(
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
        """A block is several whole lines of one image, or a part of one line."""
        block_lines = job.block_rows // job.block_width
        across = (job.out_width + job.block_width - 1) // job.block_width
        down = (job.out_height + block_lines - 1) // block_lines
        ranges = (job.out_channels + job.task_panels * WIDTH - 1) // (job.task_panels * WIDTH)
        first_channel = task % ranges * job.task_panels * WIDTH
        last_channel = min(first_channel + job.task_panels * WIDTH, job.out_channels)
        first_block = task // ranges * job.task_blocks
        last_block = min(first_block + job.task_blocks, job.images * down * across)
        table, sums = as_table(scratch + job.table), as_int32s(scratch + job.sums)
        zero_point, located = x_zero[0] ^ job.sign_flip, 0
        fill_padding(job, zero_point, WIDTH // 4, scratch)

        for block in range(first_block, last_block):
            image, out_y = block // (across * down), block // across % down * block_lines
            out_x = block % across * job.block_width
            lines = min(block_lines, job.out_height - out_y)
            width = min(job.block_width, job.out_width - out_x)
            span = (width - 1) * job.step_x + (job.kernel_width - 1) * job.dilation_x + 1
            rows, first = lines * width, (image * job.out_height + out_y) * job.out_width + out_x
            if rows != located:
                _locate_taps(job, lines, width, span, scratch)
                located = rows
            for channel in range(first_channel, last_channel, WIDTH):
                columns = min(WIDTH, last_channel - channel)
                source = as_bytes(as_floats(x) + image * job.image_stride) + channel
                panel = panels + channel // WIDTH * (HEADER_SIZE + job.taps * WIDTH)
                _gather_block(job, source, out_y, lines, out_x, span, columns, scratch)
                multiply(rows, columns, table, job.taps, 1, panel, zero_point, as_int32s(0), sums)
                finish(
                    job, first, rows, channel, columns, scratch, sums, panel,
                    x_scale, activation, float_residual, floats, level_residual, levels,
                )  # fmt: skip

    return depthwise


ROUTINES = [_depthwise_routine(microkernel) for microkernel in DEPTHWISE]
