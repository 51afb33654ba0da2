"""Windows that keep channels apart, vectorised over them: depthwise convolution and pooling."""

import math
from collections.abc import Callable
from typing import Any

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.maths import clamp
from tenserve_engine.device.jit.pointers import Floats, address_of, offset_if_given
from tenserve_engine.device.jit.tracing import (
    Term,
    Variable,
    at_least,
    both_ways,
    fma,
    loop,
    splat,
    term,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.device.routine import Routine
from tenserve_engine.kernels.conv.job import (
    AVERAGE_POOL,
    DEPTHWISE,
    MAX_POOL,
    OVERLAP,
    ChannelwiseJob,
)
from tenserve_engine.kernels.elementwise.native.formula import activate

_STRIP = 4

_Include = Callable[[Term, Term, Span, Term], Term]
"""Takes the result so far, a sample, and where its weight is."""


def _strip(include: _Include, start: float, pixels: int, vectors: int) -> Callable[..., Any]:
    """Traces adjacent output pixels that all use the same `lines` × `taps` part of the window."""

    @traced
    def strip(
        job: ChannelwiseJob,
        lines: Term,
        taps: Term,
        x: Term,
        weights: Term,
        bias: Term,
        factor: Term,
        residual: Term,
        out: Term,
    ) -> None:
        channels = term(job.out_channels)
        line_step, tap_step = job.line_stride * job.dilation_y, job.pixel_stride * job.dilation_x
        pixel_step, weight_line = job.pixel_stride * job.step_x, channels * job.kernel_width
        low, high = job.low, job.high

        def sweep(span: Span, sums: list[Variable], source: Term, weight: Term) -> None:
            with loop(0, taps) as tap:
                for pixel, total in enumerate(sums):
                    sample = span.load(source + (tap * tap_step + pixel_step * pixel))
                    total.now = include(total.now, sample, span, weight + tap * channels)

        def sweep_three(span: Span, sums: list[Variable], source: Term, weight: Term) -> None:
            """Neighbouring outputs share their samples, so each is loaded once."""
            for position in range(pixels + 2):
                sample = span.load(source + pixel_step * position)
                for pixel in range(max(0, position - 2), min(pixels, position + 1)):
                    own = weight + channels * (position - pixel)
                    sums[pixel].now = include(sums[pixel].now, sample, span, own)

        is_common = taps.equals(3) & term(tap_step).equals(pixel_step)
        for span in spans(channels, vectors):
            sums = [Variable(splat(start, span.lanes)) for _ in range(pixels)]
            for common in both_ways(is_common) if pixels > 1 and include is _weighted else [False]:
                with loop(0, lines) as line:
                    method = sweep_three if common else sweep
                    method(span, sums, x + line * line_step, weights + line * weight_line)
            if include is _average:
                for total in sums:
                    total.now *= factor
            if include is _weighted:
                for total in sums:
                    total.now += span.load(bias)
                with when(residual.given):
                    for pixel, total in enumerate(sums):
                        total.now += span.load(residual + channels * pixel)
            for pixel, total in enumerate(sums):
                span.store(out + channels * pixel, clamp(total.now, low, high))

    return strip


def _weighted(total: Term, sample: Term, span: Span, weight: Term) -> Term:
    return fma(sample, span.load(weight), total)


def _average(total: Term, sample: Term, *_: object) -> Term:
    return total + sample


def _largest(total: Term, sample: Term, *_: object) -> Term:
    return where(sample.equals(sample), at_least(total, sample), sample)


@inlined
def taps_within(origin: int, dilation: int, kernel: int, start: int, stop: int) -> tuple[int, int]:
    """The first tap that lands in [start, stop), and how many do."""
    first, last = 0, kernel
    while first < last and origin + first * dilation < start:
        first += 1
    while first < last and origin + (last - 1) * dilation >= stop:
        last -= 1
    return first, last - first


def _channelwise_routine(declared: Routine, include: _Include, start: float) -> Callable[..., None]:
    wide, single = _strip(include, start, _STRIP, 2), _strip(include, start, 1, 4)

    @implements(declared)
    def channelwise(
        job: ChannelwiseJob,
        task: int,
        scratch: Floats,
        x: Floats,
        weights: Floats,
        bias: Floats,
        residual: Floats,
        activation: Floats,
        out: Floats,
    ) -> None:
        """`weights` is [line, tap, channel]. Pooling reads none of the operands after `x`."""
        ranges = (job.out_width + job.task_width - 1) // job.task_width
        first_x = task % ranges * job.task_width
        last_x = min(first_x + job.task_width, job.out_width)
        first_line = task // ranges * job.task_lines
        reach = (job.kernel_width - 1) * job.dilation_x
        channels, registers = job.out_channels, scratch + job.registers
        for out_line in range(
            first_line, min(first_line + job.task_lines, job.images * job.out_height)
        ):
            y = out_line % job.out_height * job.step_y - job.top
            skipped, lines = taps_within(y, job.dilation_y, job.kernel_height, 0, job.height)
            padded_lines = taps_within(
                y, job.dilation_y, job.kernel_height, y, job.height + job.bottom
            )[1]
            source = x + out_line // job.out_height * job.image_stride
            source = source + (y + skipped * job.dilation_y) * job.line_stride
            line_weights = weights + skipped * job.kernel_width * channels
            out_x = first_x
            while out_x < last_x:
                at = out_x * job.step_x - job.left
                first, taps = taps_within(at, job.dilation_x, job.kernel_width, 0, job.width)
                count = lines * taps
                if job.counts_padding:
                    stop = job.width + job.right
                    count = (
                        padded_lines
                        * taps_within(at, job.dilation_x, job.kernel_width, at, stop)[1]
                    )
                place = (out_line * job.out_width + out_x) * channels
                pixel = source + (at + first * job.dilation_x) * job.pixel_stride
                weight, extra = line_weights + first * channels, offset_if_given(residual, place)
                factor = 1 / max(count, 1)
                end = at + (_STRIP - 1) * job.step_x + reach
                if at >= 0 and end < job.width and out_x + _STRIP <= last_x:
                    wide(job, lines, taps, pixel, weight, bias, factor, extra, out + place)
                    out_x += _STRIP
                else:
                    single(job, lines, taps, pixel, weight, bias, factor, extra, out + place)
                    out_x += 1
            if address_of(activation):
                written = out + (out_line * job.out_width + first_x) * channels
                activate(activation, last_x - first_x, channels, written, channels, registers)

    return channelwise


convolve = _channelwise_routine(DEPTHWISE, _weighted, 0.0)
average = _channelwise_routine(AVERAGE_POOL, _average, 0.0)
largest = _channelwise_routine(MAX_POOL, _largest, -math.inf)


@traced
def _add_into(total: Term, first: Term, second: Term, count: Term) -> None:
    for span in spans(count, 2):
        span.store(total, span.load(first) + span.load(second))


@implements(OVERLAP)
def overlap(
    job: ChannelwiseJob,
    task: int,
    scratch: Floats,
    patches: Floats,
    bias: Floats,
    zeros: Floats,
    activation: Floats,
    out: Floats,
) -> None:
    """Finish a transposed convolution: sum the [line, tap, channel] patch of each input pixel."""
    ranges = (job.out_width + job.task_width - 1) // job.task_width
    first_x = task % ranges * job.task_width
    last_x = min(first_x + job.task_width, job.out_width)
    first_line, channels = task // ranges * job.task_lines, job.out_channels
    registers = scratch + job.registers
    for out_line in range(
        first_line, min(first_line + job.task_lines, job.images * job.out_height)
    ):
        line = out + out_line * job.out_width * channels
        for out_x in range(first_x, last_x):
            _add_into(line + out_x * channels, bias, zeros, channels)
        for tap_y in range(job.kernel_height):
            y, off_grid = divmod(
                out_line % job.out_height + job.top - tap_y * job.dilation_y, job.step_y
            )
            if off_grid or not 0 <= y < job.height:
                continue
            source = patches + out_line // job.out_height * job.image_stride + y * job.line_stride
            for tap_x in range(job.kernel_width):
                shift = tap_x * job.dilation_x - job.left
                tap = source + (tap_y * job.kernel_width + tap_x) * channels
                start = max(0, -((shift - first_x) // job.step_x))
                for at in range(start, min(job.width, -((shift - last_x) // job.step_x))):
                    total = line + (at * job.step_x + shift) * channels
                    _add_into(total, total, tap + at * job.pixel_stride, channels)
        if address_of(activation):
            written = line + first_x * channels
            activate(activation, last_x - first_x, channels, written, channels, registers)
