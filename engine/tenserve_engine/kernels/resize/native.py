"""Resizing along one axis, vectorised over all the axes inside it."""

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Floats, Ints
from tenserve_engine.device.jit.tracing import Term, Variable, fma, loop, traced
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.kernels.resize.job import RESAMPLE, ResampleJob


@traced
def _blend(x: Term, inner: Term, taps: Term, pixels: Term, weights: Term, out: Term) -> None:
    first, first_weight = x + pixels[0] * inner, weights[0]
    for span in spans(inner, 4):
        total = Variable(span.load(first) * first_weight)
        with loop(1, taps) as tap:
            total.now = fma(span.load(x + pixels[tap] * inner), weights[tap], total.now)
        span.store(out, total.now)


@implements(RESAMPLE)
def along_axis(
    job: ResampleJob,
    task: int,
    scratch: Floats,
    x: Floats,
    pixels: Ints,
    weights: Floats,
    out: Floats,
) -> None:
    """`pixels` and `weights` are [new, tap]."""
    first = task * job.task_rows
    source, index = x + first // job.new * job.old * job.inner, first % job.new
    for row in range(first, min(first + job.task_rows, job.outer * job.new)):
        taps = index * job.taps
        _blend(source, job.inner, job.taps, pixels + taps, weights + taps, out + row * job.inner)
        index += 1
        if index == job.new:
            source, index = source + job.old * job.inner, 0
