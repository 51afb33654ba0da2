"""Dynamic quantization of float32 to uint8."""

import math

from llvmlite import ir

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Bytes, Floats, as_floats
from tenserve_engine.device.jit.tracing import (
    INT32,
    Term,
    Variable,
    at_least,
    at_most,
    loop,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import Reduction, spans
from tenserve_engine.kernels.int8.job import EXTREMES, TO_UINT8, FlatJob


@traced
def _find_extremes(x: Term, count: Term, out: Term) -> None:
    low, high = Reduction(math.inf, at_most, 2), Reduction(-math.inf, at_least, 2)
    for span in spans(count, 2):
        low.include(span, span.load(x))
        high.include(span, span.load(x))
    out[0], out[1] = low.result(), high.result()


@implements(EXTREMES)
def extremes(job: FlatJob, task: int, scratch: Floats, x: Floats, out: Floats) -> None:
    """The least and the largest of each task's part. NaN is passed over."""
    start = task * job.task_size
    _find_extremes(x + start, min(job.task_size, job.size - start), out + 2 * task)


def _level(x: Term) -> Term:
    return at_most(where(x > 0.0, x, 0.0), 255.0)


def _as_byte(level: Term) -> Term:
    return level.converted("fptosi", INT32).converted("trunc", ir.IntType(8))


@traced
def _quantize(
    x: Term, count: Term, parts: Term, part_count: Term, out: Term, scale: Term, zero_point: Term
) -> None:
    low, high = Variable(0.0), Variable(0.0)
    with loop(0, part_count) as part:
        low.now = at_most(low.now, parts[part * 2])
        high.now = at_least(high.now, parts[part * 2 + 1])
    step = where(low.now < high.now, (high.now - low.now) / 255.0, 1.0)
    zero = _level(maths.round_half_even(-low.now / step))
    with when(scale.given):
        scale[0], zero_point[0] = step, _as_byte(zero)
    for span in spans(count, 2):
        span.store(out, _as_byte(_level(maths.round_half_even(span.load(x) / step) + zero)))


@implements(TO_UINT8)
def to_uint8(
    job: FlatJob,
    task: int,
    scratch: Floats,
    x: Floats,
    parts: Floats,
    out: Bytes,
    scale: Floats,
    zero_point: Bytes,
) -> None:
    """Dynamic quantization, from what `extremes` found. The first task reports the grid."""
    start = task * job.task_size
    count, reported = min(job.task_size, job.size - start), as_floats(0) if task else scale
    _quantize(x + start, count, parts, job.tasks, out + start, reported, zero_point)
