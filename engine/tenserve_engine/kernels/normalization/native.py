"""Softmax and normalization along rows of adjacent elements."""

import math
import operator
from collections.abc import Callable

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Floats
from tenserve_engine.device.jit.tracing import (
    Term,
    Variable,
    at_least,
    fma,
    lanewise,
    term,
    traced,
    when,
)
from tenserve_engine.device.jit.vectors import Reduction, Span, spans
from tenserve_engine.kernels.normalization.job import NORMALIZE, SOFTMAX, RowsJob


def total_of(count: Term, item: Callable[[Span], Term], vectors: int = 4) -> Term:
    total = Reduction(0.0, operator.add, vectors)
    for span in spans(count, vectors):
        total.include(span, item(span))
    return total.result()


def largest_of(count: Term, item: Callable[[Span], Term]) -> Term:
    """The largest item of a run, ignoring NaN."""
    largest = Reduction(-math.inf, at_least, 2)
    for span in spans(count, 2):
        largest.include(span, item(span))
    return largest.result()


def stored(span: Span, pointer: Term, value: Term) -> Term:
    span.store(pointer, value)
    return value


@traced
def scale_row(row: Term, count: Term, factor: Term) -> None:
    for span in spans(count, 2):
        span.store(row, span.load(row) * factor)


@traced
def _exponentials(x: Term, out: Term, count: Term) -> Term:
    largest = largest_of(count, lambda span: span.load(x))
    return total_of(count, lambda span: stored(span, out, maths.exp(span.load(x) - largest)), 2)


@implements(SOFTMAX)
def softmax(job: RowsJob, task: int, scratch: Floats, x: Floats, out: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        line = out + row * job.columns
        total = _exponentials(x + row * job.row_stride, line, job.columns)
        scale_row(line, job.columns, 1 / total)


@traced
def _normalize_row(
    x: Term, out: Term, count: Term, share: Term, job: RowsJob, scale: Term, bias: Term
) -> None:
    mean = Variable(0.0)
    with when(term(job.centered) > 0):
        mean.now = total_of(count, lambda span: span.load(x)) * share

    def square(span: Span) -> Term:
        deviation = span.load(x) - mean.now
        return deviation * deviation

    factor = 1.0 / lanewise("sqrt", fma(total_of(count, square), share, job.epsilon))
    for span in spans(count, 2):
        span.store(out, fma((span.load(x) - mean.now) * factor, span.load(scale), span.load(bias)))


@implements(NORMALIZE)
def normalize(
    job: RowsJob, task: int, scratch: Floats, x: Floats, scale: Floats, bias: Floats, out: Floats
) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        source, line = x + row * job.row_stride, out + row * job.columns
        _normalize_row(source, line, job.columns, 1 / job.columns, job, scale, bias)
