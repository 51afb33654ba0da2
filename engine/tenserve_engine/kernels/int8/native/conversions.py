"""Elementwise work on runs of adjacent levels: quantization and back, addition and tables."""

import math

from llvmlite import ir

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements, inlined, routine
from tenserve_engine.device.jit.pointers import Bytes, Floats, Ints, address_of
from tenserve_engine.device.jit.tracing import (
    INT64,
    Term,
    Variable,
    at_least,
    at_most,
    builder,
    call,
    lanewise,
    loop,
    shuffle,
    term,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import Reduction, Span, spans
from tenserve_engine.device.target import TARGET
from tenserve_engine.kernels.int8.job import (
    ADD,
    DEQUANTIZE,
    DYNAMIC_QUANTIZE,
    EXTREMES,
    LOOK_UP,
    QUANTIZE,
    FlatJob,
    SlicesJob,
)
from tenserve_engine.kernels.int8.native.levels import (
    TracedAddition,
    TracedLevels,
    byte_spans,
    centered,
)

# The two ways to a quotient below 256 differ by at most 2**-13, even with a subnormal reciprocal.
_CLEAR_OF_A_TIE = 0.5 - 2**-12
# Instructions that pick bytes from a table of 16: the feature, the intrinsic and its lanes.
_BYTE_SHUFFLES = (
    ("avx512bw", "llvm.x86.avx512.pshuf.b.512", 64),
    ("avx2", "llvm.x86.avx2.pshuf.b", 32),
    ("ssse3", "llvm.x86.ssse3.pshuf.b.128", 16),
    ("neon", "llvm.aarch64.neon.tbl1.v16i8", 16),
)


@inlined
def _part(job: FlatJob, task: int) -> tuple[int, int]:
    """Where a task's elements start, and how many it has."""
    start = task * job.task_size
    return start, min(job.task_size, job.size - start)


def _any(conditions: Term) -> Term:
    return Term(builder().bitcast(conditions.value, ir.IntType(conditions.lanes))).equals(0) ^ 1


@traced
def _divide_and_round(x: Term, count: Term, scale: Term, zero_point: Term, out: Term) -> None:
    """Division is slow, and a product with the reciprocal rounds alike unless it is near a tie."""
    levels, reciprocal = TracedLevels(zero_point, term(0), term(255)), 1.0 / scale
    for span in byte_spans(count):
        steps = Variable(span.load(x) * reciprocal)
        error = lanewise("fabs", steps.now - ((steps.now + maths.ROUNDER) - maths.ROUNDER))
        with when(_any((error < _CLEAR_OF_A_TIE) ^ 1)):
            steps.now = span.load(x) / scale
        span.store(out, levels.nearest(steps.now))


@routine
def quantize_run(x: Floats, count: int, scale: float, zero_point: int, out: Bytes) -> None:
    _divide_and_round(x, count, scale, zero_point, out)


@implements(QUANTIZE)
def quantize(job: FlatJob, task: int, scratch: Floats, x: Floats, out: Bytes) -> None:
    start, count = _part(job, task)
    quantize_run(x + start, count, job.scale, job.zero_point, out + start)


@traced
def _dequantize(x: Term, count: Term, scale: Term, zero_point: Term, out: Term) -> None:
    for span in spans(count, 2):
        span.store(out, centered(span.load(x), zero_point) * scale)


@implements(DEQUANTIZE)
def dequantize(
    job: FlatJob, task: int, scratch: Floats, x: Bytes, x_zero: Bytes, out: Floats
) -> None:
    """A zero point that is computed in the run replaces the job's."""
    start, count = _part(job, task)
    zero_point = x_zero[0] if address_of(x_zero) else job.zero_point
    _dequantize(x + start, count, job.scale, zero_point, out + start)


@traced
def _add(job: FlatJob, x: Term, other: Term, count: Term, out: Term) -> None:
    addition = TracedAddition(job)
    for span in byte_spans(count):
        span.store(out, addition(centered(span.load(x), addition.first_zero), span.load(other)))


@implements(ADD)
def add(job: FlatJob, task: int, scratch: Floats, x: Bytes, other: Bytes, out: Bytes) -> None:
    start, count = _part(job, task)
    _add(job, x + start, other + start, count, out + start)


def _look_up_vectors(name: str, lanes: int, x: Term, count: Term, table: Term, out: Term) -> None:
    """The low four bits of a byte pick an entry from each row of 16, and the high four a row."""
    rows = [Span(first, 16).load(table) for first in range(0, 256, 16)]
    rows = [shuffle(row, [lane % 16 for lane in range(lanes)]) for row in rows]
    with loop(0, count, lanes) as offset:
        levels = Span(offset, lanes).load(x)
        picks = [call(name, levels.value.type, row.value, (levels & 15).value) for row in rows]
        for bit in range(4, 8):
            is_set = (levels << (7 - bit)) < 0
            picks = [where(is_set, b, a) for a, b in zip(picks[::2], picks[1::2], strict=True)]
        Span(offset, lanes).store(out, picks[0])


@traced
def _look_up(x: Term, count: Term, table: Term, out: Term) -> None:
    done = term(0)
    for _, name, lanes in [each for each in _BYTE_SHUFFLES if TARGET.has(each[0])][:1]:
        done = count & -lanes
        _look_up_vectors(name, lanes, x, done, table, out)
    with loop(done, count) as index:
        out[index] = table[x[index].converted("zext", INT64)]


@implements(LOOK_UP)
def look_up(job: FlatJob, task: int, scratch: Floats, x: Bytes, table: Bytes, out: Bytes) -> None:
    start, count = _part(job, task)
    _look_up(x + start, count, table, out + start)


@traced
def _find_extremes(x: Term, count: Term, out: Term) -> None:
    low, high = Reduction(math.inf, at_most, 4), Reduction(-math.inf, at_least, 4)
    for span in spans(count, 4):
        low.include(span, span.load(x))
        high.include(span, span.load(x))
    out[0], out[1] = low.result(), high.result()


@implements(EXTREMES)
def find_extremes(job: SlicesJob, task: int, scratch: Floats, x: Floats, extremes: Floats) -> None:
    """The least and the largest of each slice. NaN is passed over."""
    for index in range(task * job.task_slices, min((task + 1) * job.task_slices, job.slices)):
        start = index * job.slice_size
        _find_extremes(x + start, min(job.slice_size, job.size - start), extremes + 2 * index)


@traced
def _choose_grid(extremes: Term, start: Term, stop: Term, grid: Term) -> None:
    """Write the scale and the zero point that span zero and these slices' extremes."""
    low, high = Variable(0.0), Variable(0.0)
    with loop(start, stop) as index:
        low.now = at_most(low.now, extremes[index * 2])
        high.now = at_least(high.now, extremes[index * 2 + 1])
    scale = where(low.now < high.now, (high.now - low.now) / 255.0, 1.0)
    zero_point = maths.round_half_even(-low.now / scale)
    grid[0], grid[1] = scale, at_most(where(zero_point > 0.0, zero_point, 0.0), 255.0)


@implements(DYNAMIC_QUANTIZE)
def quantize_dynamically(
    job: SlicesJob,
    task: int,
    scratch: Floats,
    x: Floats,
    extremes: Floats,
    spans: Ints,
    out: Bytes,
    scale: Floats,
    zero_point: Bytes,
) -> None:
    """Slice i takes its grid from the slices in `spans[i]`. With no spans, all share one."""
    grid, chosen_for = scratch + job.grid, -1
    for index in range(task * job.task_slices, min((task + 1) * job.task_slices, job.slices)):
        first, stop, reports = 0, job.slices, 0 if index else 1
        if address_of(spans):
            first, stop = max(spans[2 * index], 0), min(spans[2 * index + 1], job.slices)
            reports = job.slice_rows
        if first != chosen_for:
            _choose_grid(extremes, first, stop, grid)
            chosen_for = first
        for row in range(index * reports, (index + 1) * reports):
            scale[row], zero_point[row] = grid[0], int(grid[1])
        start = index * job.slice_size
        count = min(job.slice_size, job.size - start)
        quantize_run(x + start, count, grid[0], int(grid[1]), out + start)
