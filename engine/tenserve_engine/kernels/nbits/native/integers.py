"""Products of block-quantized weights with inputs that are rounded to int8.

Each group of a row's inputs has a scale of its own, and a row's sums run over its groups in order.
So a row's bits depend on no other row, nor on how many there are.

A strip of weights is a series of blocks. Each has a line of scales, a line of zero points if the
file has any, and then lines of 32-bit words as the file has them. A line has `STRIP` entries.
Quantized inputs are [group, row, GROUP_WORDS].
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from tenserve_engine.device.jit import dots
from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.maths import ROUNDER, clamp
from tenserve_engine.device.jit.pointers import Floats, address_of, offset_if_given
from tenserve_engine.device.jit.tracing import (
    FLOAT,
    INT32,
    Term,
    Variable,
    at_least,
    both_ways,
    builder,
    cases,
    fma,
    fold,
    loop,
    shaped,
    shuffle,
    splat,
    term,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import Span, prefetch, spans
from tenserve_engine.device.target import CACHE_LINE, LANES, TARGET
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.nbits.job import (
    GROUP,
    GROUP_PRODUCTS,
    GROUP_WORDS,
    QUANTIZE_GROUPS,
    STRIP,
    GroupProductJob,
    GroupQuantizationJob,
)

_LEVEL_WORDS = _SCALE = GROUP // 4
_SUM = _SCALE + 1
_VECTORS = [Span(column) for column in range(0, STRIP, LANES)]
_ROUNDER_BITS = 0x4B400000
# The reciprocal of a smaller scale would overflow.
_SMALLEST_RANGE = 1e-30
# A dot product is slow to give its sum, so it needs more at once. More still would spill.
_ROWS_AT_ONCE = {"pairs": 2, "dots": 4}
_AHEAD = 512


def _level_order(bits: int) -> list[int]:
    """One shift and mask of a word of weights gives the same field of each of its four bytes."""
    fields = 8 // bits
    words = range(0, GROUP, 4 * fields)
    return [word + byte * fields + f for word in words for f in range(fields) for byte in range(4)]


@traced
def _quantize_row(job: GroupQuantizationJob, x: Term, out: Term) -> None:
    for bits in cases(term(job.bits), [2, 4, 8]):
        with loop(0, job.groups) as group:
            values = Span(group * GROUP, GROUP).load(x)
            # Compared as integers, NaN is the largest, and so reaches the scale and the result.
            magnitudes = values.bits_as(INT32) & 0x7FFFFFFF
            largest = at_least(fold(magnitudes, at_least).bits_as(FLOAT), _SMALLEST_RANGE)
            levels = (values * (127.0 / largest) + ROUNDER).bits_as(INT32) - _ROUNDER_BITS
            scale, record = largest * (1 / 127), out + group * job.rows * GROUP_WORDS
            narrow = shuffle(levels.converted("trunc", dots.INT8), _level_order(bits))
            words = Term(builder().bitcast(narrow.value, shaped(FLOAT, _LEVEL_WORDS)))
            Span(0, _LEVEL_WORDS).store(record, words)
            record[_SCALE] = scale
            total = fold(levels, operator.add).converted("sitofp", FLOAT)
            record[_SUM] = total * (scale * -term(job.zero_point))


@implements(QUANTIZE_GROUPS)
def quantize_groups(
    job: GroupQuantizationJob, task: int, scratch: Floats, x: Floats, out: Floats
) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        _quantize_row(job, x + row * job.row_stride, out + row * GROUP_WORDS)


def _add_pairs(total: Term | None, weights: Term, levels: Term) -> Term:
    """A whole group's products with weights of up to 4 bits fit in int16: 16 × 15 × 127."""
    pairs = dots.saturating_pairs(weights, levels)
    return pairs if total is None else total + pairs


def _add_dots(total: Term | None, weights: Term, levels: Term, bits: int) -> Term:
    dot = dots.signed_dot if bits < 8 and TARGET.has("dotprod") else dots.unsigned_dot
    return dot(splat(Term(INT32(0))) if total is None else total, weights, levels)


def _group_sums(
    method: str, bits: int, weights: Sequence[Sequence[Term]], records: Sequence[Term]
) -> list[list[Term]]:
    """The int32 sums of one group, for each row's record and each vector of columns."""
    add = _add_pairs if method == "pairs" else partial(_add_dots, bits=bits)
    sums: list[list[Term]] = []
    for word, vectors in enumerate(weights):
        levels = [splat(record[word].bits_as(INT32)) for record in records]
        sums = [
            [add(sums[row][v] if sums else None, w, x) for v, w in enumerate(vectors)]
            for row, x in enumerate(levels)
        ]
    return [list(map(dots.widened_pairs, row)) for row in sums] if method == "pairs" else sums


def _group_weights(lines: Term, bits: int) -> list[list[Term]]:
    """One group's weights as bytes: for each word of levels, a vector for each of `_VECTORS`."""
    mask, weights = (2**bits - 1) * 0x01010101, []
    for line in range(bits):
        words = [vector.load(lines + line * STRIP).bits_as(INT32) for vector in _VECTORS]
        for shift in range(0, 8, bits):
            weights.append(words if bits == 8 else [(word >> shift) & mask for word in words])
    return weights


def _lines_at(start: Term, count: int) -> Term:
    """Hardware prefetching alone leaves a core waiting for about a fifth of the time."""
    for offset in range(0, count * STRIP, CACHE_LINE):
        prefetch(start, _AHEAD + offset, level=1)
    return start


@traced
def _finish_row(
    job: GroupProductJob, totals: Term, columns: Term, bias: Term, residual: Term, out: Term
) -> None:
    for span in spans(columns):
        y = Variable(span.load(totals))
        for addend in bias, residual:
            with when(addend.given):
                y.now += span.load(addend)
        span.store(out, clamp(y.now, job.low, job.high))


def _product_routine(method: str, bits: int) -> Callable[..., None]:
    def add_group(
        rows: Term, x: Term, lines: Term, scales: list[Term], zeros: list[Term], totals: Term
    ) -> None:
        """The weights stay in registers while all rows pass, and the totals in the L1 cache."""
        weights, most = _group_weights(_lines_at(lines, bits), bits), _ROWS_AT_ONCE[method]
        whole = rows & -most
        for start, stop, count in (0, whole, most), (whole, rows, 1):
            with loop(start, stop, count) as first:
                records = [x + (first + row) * GROUP_WORDS for row in range(count)]
                for row, sums in enumerate(_group_sums(method, bits, weights, records)):
                    record, line = records[row], totals + (first + row) * STRIP
                    for v, vector in enumerate(_VECTORS):
                        offset = zeros[v] * record[_SUM] if zeros else record[_SUM]
                        y = fma(sums[v].converted("sitofp", FLOAT), record[_SCALE], offset)
                        vector.store(line, fma(y, scales[v], vector.load(line)))

    @traced
    def multiply_strip(
        job: GroupProductJob, rows: Term, x: Term, strip: Term, totals: Term
    ) -> None:
        with loop(0, rows * STRIP, LANES) as offset:
            Span(offset).store(totals, splat(0.0))
        for has_zero_points in both_ways(term(job.has_zero_points) > 0):
            lines, header = Variable(strip), 1 + has_zero_points
            with loop(0, job.groups, job.block_groups) as first:
                block = _lines_at(lines.now, header)
                scales = [vector.load(block) for vector in _VECTORS]
                zeros = [vector.load(block + STRIP) for vector in _VECTORS if has_zero_points]
                lines.now += header * STRIP
                stop = first + job.block_groups
                with loop(first, where(stop < job.groups, stop, job.groups)) as group:
                    inputs = x + group * job.rows * GROUP_WORDS
                    add_group(rows, inputs, lines.now, scales, zeros, totals)
                    lines.now += bits * STRIP

    @implements(GROUP_PRODUCTS[method, bits])
    def multiply(
        job: GroupProductJob,
        task: int,
        scratch: Floats,
        x: Floats,
        strips: Floats,
        bias: Floats,
        residual: Floats,
        activation: Floats,
        out: Floats,
    ) -> None:
        width = job.task_strips * STRIP
        ranges = (job.columns + width - 1) // width
        first, start = task // ranges * job.task_rows, task % ranges * width
        rows, stop = min(job.task_rows, job.rows - first), min(start + width, job.columns)
        totals = scratch + job.totals
        for column in range(start, stop, STRIP):
            strip = strips + column // STRIP * job.strip_size
            multiply_strip(job, rows, x + first * GROUP_WORDS, strip, totals)
            for row in range(rows):
                place = (first + row) * job.columns + column
                _finish_row(
                    job, totals + row * STRIP, min(STRIP, stop - column),
                    offset_if_given(bias, column), offset_if_given(residual, place), out + place,
                )  # fmt: skip
        if address_of(activation):
            written = out + first * job.columns + start
            activate(activation, rows, stop - start, written, job.columns, scratch + job.registers)

    return multiply


for _method, _bits in GROUP_PRODUCTS:
    _product_routine(_method, _bits)
