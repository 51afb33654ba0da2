"""Turns a block of int32 sums into a product's output: floats, or uint8 levels."""

from tenserve_engine.device.jit.compiler import routine
from tenserve_engine.device.jit.maths import clamp
from tenserve_engine.device.jit.pointers import Bytes, Floats, Int32s, address_of, offset_if_given
from tenserve_engine.device.jit.tracing import FLOAT, Term, both_ways, loop, term, traced
from tenserve_engine.device.jit.vectors import Span, prefetch, spans
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.int8.job import WIDTH, Header, ProductJob
from tenserve_engine.kernels.int8.native.levels import (
    TracedAddition,
    TracedLevels,
    as_float,
    byte_spans,
)


def _whole(span: Span) -> Span:
    """Sums and panels are as wide as any span, so reading them needs no mask."""
    return Span(span.offset, span.lanes)


def _constants(panel: Term, row: Header, span: Span) -> Term:
    return _whole(span).load(panel + row * WIDTH).bits_as(FLOAT)


@traced
def _write_levels(
    job: ProductJob, rows: Term, columns: Term, sums: Term, panel: Term, residual: Term, out: Term
) -> None:
    levels, addition, stride = TracedLevels.of(job), TracedAddition(job), term(job.out_channels)
    for adds in both_ways(residual.given):
        for span in byte_spans(columns):
            scale = _constants(panel, Header.SCALE, span)
            with loop(0, rows) as row:
                # The next block's lines take as long to arrive as its sums take to compute.
                for array in (out, residual) if adds else (out,):
                    prefetch(array, (row + rows) * stride + span.offset)
                steps = as_float(_whole(span).load(sums + row * WIDTH)) * scale
                if adds:
                    own = levels.rounded(steps, addition.first_zero)
                    result = addition(own, span.load(residual + row * stride))
                else:
                    result = levels.nearest(steps)
                span.store(out + row * stride, result)


@traced
def _write_floats(
    job: ProductJob,
    rows: Term,
    columns: Term,
    sums: Term,
    panel: Term,
    x_scale: Term,
    residual: Term,
    out: Term,
) -> None:
    stride, scale_stride = term(job.out_channels), term(job.has_row_grids)
    low, high = job.low, job.high
    for adds in both_ways(residual.given):
        for span in spans(columns, 4):
            scale, bias = (_constants(panel, at, span) for at in (Header.SCALE, Header.FLOAT_BIAS))
            with loop(0, rows) as row:
                factor = scale * x_scale[row * scale_stride]
                y = as_float(_whole(span).load(sums + row * WIDTH)) * factor + bias
                if adds:
                    y += span.load(residual + row * stride)
                span.store(out + row * stride, clamp(y, low, high))


@routine
def finish(
    job: ProductJob,
    first_row: int,
    rows: int,
    first_column: int,
    columns: int,
    scratch: Floats,
    sums: Int32s,
    panel: Int32s,
    x_scale: Floats,
    activation: Floats,
    float_residual: Floats,
    floats: Floats,
    level_residual: Bytes,
    levels: Bytes,
) -> None:
    """The operands from `x_scale` on are the product's own, whole."""
    corner = first_row * job.out_channels + first_column
    if address_of(levels):
        added = offset_if_given(level_residual, corner)
        _write_levels(job, rows, columns, sums, panel, added, levels + corner)
        return
    scales, out = x_scale + first_row * job.has_row_grids, floats + corner
    residual = offset_if_given(float_residual, corner)
    _write_floats(job, rows, columns, sums, panel, scales, residual, out)
    if address_of(activation):
        activate(activation, rows, columns, out, job.out_channels, scratch + job.registers)
