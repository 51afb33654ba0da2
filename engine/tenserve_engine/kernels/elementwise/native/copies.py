"""Gathers a strided block into rows of adjacent elements."""

from tenserve_engine.device.jit.compiler import implements, routine
from tenserve_engine.device.jit.pointers import Bytes, Floats, Ints
from tenserve_engine.device.jit.tracing import Term, shuffle, traced
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.device.target import LANES
from tenserve_engine.kernels.elementwise.job import COPY_BYTES, FormulaJob

_SIDE = 4


@routine
def gather(
    rows: int,
    columns: int,
    source: Floats,
    row_stride: int,
    column_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    if column_stride == 1 and columns >= LANES:
        for row in range(rows):
            _copy(source + row * row_stride, out + row * out_stride, columns)
    elif column_stride == 0 and columns >= LANES:
        for row in range(rows):
            fill(out + row * out_stride, columns, source[row * row_stride])
    else:
        square_rows = rows & -_SIDE if row_stride == 1 else 0
        square_columns = columns & -_SIDE
        for column in range(0, square_columns, _SIDE):
            for row in range(0, square_rows, _SIDE):
                corner = source + row + column * column_stride
                _transpose_square(
                    corner, column_stride, out + row * out_stride + column, out_stride
                )
        for column in range(columns):
            for row in range(square_rows if column < square_columns else 0, rows):
                out[row * out_stride + column] = source[row * row_stride + column * column_stride]


@implements(COPY_BYTES)
def copy_bytes(
    job: FormulaJob, task: int, scratch: Floats, layout: Ints, out: Bytes, x0: Bytes
) -> None:
    """`layout` holds the outer sizes, then the outer, row and column strides of each operand."""
    across = (job.columns + job.block_columns - 1) // job.block_columns
    down = (job.rows + job.block_rows - 1) // job.block_rows
    rank = job.outer_rank
    out_steps, steps = layout + rank, layout + 2 * rank + 2
    step = steps[rank + 1]
    for block in range(task * job.task_blocks, min((task + 1) * job.task_blocks, job.blocks)):
        first, outer = block % across * job.block_columns, block // (across * down)
        top = block // across % down * job.block_rows
        columns = min(job.block_columns, job.columns - first)
        source, target = x0 + first * step, out + first
        for axis in range(rank - 1, -1, -1):
            outer, index = divmod(outer, layout[axis])
            source, target = source + index * steps[axis], target + index * out_steps[axis]
        for row in range(top, min(top + job.block_rows, job.rows)):
            line, out_line = source + row * steps[rank], target + row * out_steps[rank]
            if step == 1:
                _copy(line, out_line, columns)
            else:
                for column in range(columns):
                    out_line[column] = line[column * step]


@traced
def fill(out: Term, count: Term, value: Term) -> None:
    for span in spans(count):
        span.store(out, value)


@traced
def _copy(source: Term, out: Term, count: Term) -> None:
    for span in spans(count):
        span.store(out, span.load(source))


@traced
def _transpose_square(source: Term, source_stride: Term, out: Term, out_stride: Term) -> None:
    line = Span(lanes=_SIDE)
    a, b, c, d = (line.load(source + source_stride * index) for index in range(_SIDE))
    for half, pairs in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
        ab, cd = shuffle(a, pairs, b), shuffle(c, pairs, d)
        for index, order in enumerate(([0, 1, 4, 5], [2, 3, 6, 7])):
            line.store(out + out_stride * (2 * half + index), shuffle(ab, order, cd))
