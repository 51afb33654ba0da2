"""Conversions between floats, 8-bit integers and the int16 that integer products multiply."""

from llvmlite import ir

from tenserve_engine.kernels.jobs import RowsJob
from tenserve_engine.kernels.native import maths
from tenserve_engine.kernels.native.compiler import routine
from tenserve_engine.kernels.native.pointers import Bytes, Floats, Int16s, Ints
from tenserve_engine.kernels.native.rows import largest_of
from tenserve_engine.kernels.native.tracing import INT32, Term, at_most, traced, where
from tenserve_engine.kernels.native.vectors import spans


@traced
def _find_extremes(x: Term, count: Term, out: Term) -> None:
    out[0] = -largest_of(count, lambda span: -span.load(x))
    out[1] = largest_of(count, lambda span: span.load(x))


@routine
def extremes(job: RowsJob, task: int, scratch: Floats, x: Floats, out: Floats) -> None:
    """The least and the largest of each task's part of a flat array. NaN is passed over."""
    start = task * job.task_rows
    _find_extremes(x + start, min(job.task_rows, job.rows - start), out + 2 * task)


@traced
def _quantize(x: Term, out: Term, count: Term, scale: Term, zero_point: Term) -> None:
    for span in spans(count, 2):
        level = maths.round_half_even(span.load(x) / scale) + zero_point
        level = at_most(where(level > 0.0, level, 0.0), 255.0)
        span.store(out, level.converted("fptosi", INT32).converted("trunc", ir.IntType(8)))


@routine
def to_uint8(job: RowsJob, task: int, scratch: Floats, x: Floats, grid: Floats, out: Bytes) -> None:
    """`grid` holds the scale and the zero point."""
    start = task * job.task_rows
    _quantize(x + start, out + start, min(job.task_rows, job.rows - start), grid[0], grid[1])


@routine
def centre(job: RowsJob, task: int, scratch: Floats, x: Bytes, grid: Ints, out: Int16s) -> None:
    """`grid` holds the bits to flip to make a byte unsigned, and the zero point after that."""
    start = task * job.task_rows
    source, target, flipped, zero_point = x + start, out + start, grid[0], grid[1]
    for index in range(min(job.task_rows, job.rows - start)):
        target[index] = (source[index] ^ flipped) - zero_point
