"""Pooling of uint8 levels, vectorised over channels."""

from collections.abc import Callable
from typing import Any

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.dots import INT8
from tenserve_engine.device.jit.pointers import Bytes, Floats
from tenserve_engine.device.jit.tracing import INT32, Term, Variable, loop, splat, term, traced
from tenserve_engine.device.routine import Routine
from tenserve_engine.kernels.conv.native.channelwise import taps_within
from tenserve_engine.kernels.int8.job import AVERAGE_POOL, MAX_POOL, PoolJob
from tenserve_engine.kernels.int8.native.levels import TracedLevels, as_float, byte_spans, larger


def _reducer(averages: bool) -> Callable[..., Any]:
    @traced
    def reduce_window(
        job: PoolJob, lines: Term, taps: Term, count: Term, x: Term, out: Term
    ) -> None:
        """`lines` by `taps` pixels lie in the image. An average divides by `count`."""
        line_step, tap_step = job.line_stride * job.dilation_y, job.pixel_stride * job.dilation_x
        levels, ratio = TracedLevels.of(job), job.first_ratio
        zeros = (lines * taps * job.first_zero).converted("trunc", INT32)
        for span in byte_spans(term(job.out_channels)):
            total = Variable(splat(Term(INT32(0) if averages else INT8(0)), span.lanes))
            with loop(0, lines) as line, loop(0, taps) as tap:
                sample = span.load(x + (line * line_step + tap * tap_step))
                if averages:
                    total.now += sample.converted("zext", INT32)
                else:
                    total.now = larger(total.now, sample)
            if averages:
                mean = as_float(total.now - zeros) / as_float(count)
                span.store(out, levels.nearest(mean * ratio))
            else:
                span.store(out, total.now)

    return reduce_window


def _pool_routine(declared: Routine, averages: bool) -> Callable[..., None]:
    reduce_window = _reducer(averages)

    @implements(declared)
    def pool(job: PoolJob, task: int, scratch: Floats, x: Bytes, out: Bytes) -> None:
        last_line = min((task + 1) * job.task_lines, job.images * job.out_height)
        for out_line in range(task * job.task_lines, last_line):
            y = out_line % job.out_height * job.step_y - job.top
            skipped, lines = taps_within(y, job.dilation_y, job.kernel_height, 0, job.height)
            bottom, right = job.height + job.bottom, job.width + job.right
            padded_lines = taps_within(y, job.dilation_y, job.kernel_height, y, bottom)[1]
            source = x + out_line // job.out_height * job.image_stride
            source = source + (y + skipped * job.dilation_y) * job.line_stride
            for out_x in range(job.out_width):
                at = out_x * job.step_x - job.left
                first, taps = taps_within(at, job.dilation_x, job.kernel_width, 0, job.width)
                count = lines * taps
                if job.counts_padding:
                    padded_taps = taps_within(at, job.dilation_x, job.kernel_width, at, right)[1]
                    count = padded_lines * padded_taps
                pixel = source + (at + first * job.dilation_x) * job.pixel_stride
                place = (out_line * job.out_width + out_x) * job.out_channels
                reduce_window(job, lines, taps, max(count, 1), pixel, out + place)

    return pool


largest = _pool_routine(MAX_POOL, averages=False)
average = _pool_routine(AVERAGE_POOL, averages=True)
