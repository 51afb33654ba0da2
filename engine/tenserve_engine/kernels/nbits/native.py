"""Products with block-quantized weights, which stay narrow until they are in the cache.

A panel is a series of blocks. Each has a line of scales, a line of offsets, and then lines of
32-bit words that hold successive depths, lowest bits first. A line has `PANEL` entries.
"""

import math
from collections.abc import Callable, Iterator

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import (
    Floats,
    address_of,
    as_floats,
    as_table,
    offset_if_given,
)
from tenserve_engine.device.jit.tracing import (
    FLOAT,
    INT32,
    Term,
    Variable,
    cases,
    fma,
    loop,
    splat,
    traced,
)
from tenserve_engine.device.jit.vectors import Span, prefetch
from tenserve_engine.device.target import LANES, PANEL
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.gemm.native.tile import multiply_floats
from tenserve_engine.kernels.nbits.job import BLOCK_PRODUCTS, STREAMED_BLOCK_ROWS, BlockProductJob

_VECTORS = [Span(column) for column in range(0, PANEL, LANES)]
_HEADER_LINES = 2
_CACHE_LINE = 16
_AHEAD = 1024


def _weights(
    bits: int, panel: Term, blocks: Term, words: Term
) -> Iterator[tuple[Term, list[Term]]]:
    """Emit the body of the caller's `for` for each depth, with its line of weights as vectors."""
    fields = 32 // bits

    def line_at(pointer: Term) -> list[Term]:
        for offset in range(0, PANEL, _CACHE_LINE):
            prefetch(pointer, _AHEAD + offset)
        return [vector.load(pointer) for vector in _VECTORS]

    with loop(0, blocks) as block:
        start = panel + block * (words + _HEADER_LINES) * PANEL
        scales, offsets = line_at(start), line_at(start + PANEL)
        with loop(0, words) as word:
            codes = [x.bits_as(INT32) for x in line_at(start + (word + _HEADER_LINES) * PANEL)]
            for field in range(fields):
                integers = ((x >> bits * field) & 2**bits - 1 for x in codes)
                levels = (x.converted("sitofp", FLOAT) for x in integers)
                depth = (block * words + word) * fields + field
                yield depth, list(map(fma, levels, scales, offsets))


def _block_routine(bits: int) -> Callable[..., None]:
    @traced
    def expand(panel: Term, blocks: Term, words: Term, out: Term) -> None:
        for depth, line in _weights(bits, panel, blocks, words):
            for vector, weight in zip(_VECTORS, line, strict=True):
                vector.store(out + depth * PANEL, weight)

    @traced
    def stream(
        rows: Term, table: Term, panel: Term, blocks: Term, words: Term, out: Term, stride: Term
    ) -> None:
        """Multiply a few rows as the weights are expanded, to the same bits as the tile."""
        for height in cases(rows, list(range(1, STREAMED_BLOCK_ROWS + 1))):
            sources = [table[row] for row in range(height)]
            sums = [[Variable(splat(0.0)) for _ in _VECTORS] for _ in sources]
            for depth, line in _weights(bits, panel, blocks, words):
                for source, row_sums in zip(sources, sums, strict=True):
                    for weight, total in zip(line, row_sums, strict=True):
                        total.now = fma(source[depth], weight, total.now)
            for row, row_sums in enumerate(sums):
                for vector, total in zip(_VECTORS, row_sums, strict=True):
                    vector.store(out + stride * row, total.now)

    @implements(BLOCK_PRODUCTS[bits])
    def multiply(
        job: BlockProductJob,
        task: int,
        scratch: Floats,
        x: Floats,
        panels: Floats,
        bias: Floats,
        residual: Floats,
        activation: Floats,
        out: Floats,
    ) -> None:
        width = job.task_panels * PANEL
        ranges = (job.columns + width - 1) // width
        first, start = task // ranges * job.task_rows, task % ranges * width
        rows, stop = min(job.task_rows, job.rows - first), min(start + width, job.columns)
        words, nothing = job.block_size * bits // 32, as_floats(0)
        expanded = scratch + job.expanded
        table = as_table(scratch + job.table)
        for row in range(rows):
            table[row] = x + (first + row) * job.row_stride
        few = rows <= STREAMED_BLOCK_ROWS and job.depth == job.blocks * job.block_size
        for block in range(0, job.blocks, max(job.blocks_at_once, 1)):
            blocks = min(job.blocks_at_once, job.blocks - block)
            offset, final = block * job.block_size, block + blocks == job.blocks
            for column in range(start, stop, PANEL):
                columns, place = min(PANEL, stop - column), first * job.columns + column
                panel = panels + (column * job.blocks + block * PANEL) * (words + _HEADER_LINES)
                streams = few and columns == PANEL and blocks == job.blocks
                if streams:
                    stream(rows, table, panel, blocks, words, out + place, job.columns)
                else:
                    expand(panel, blocks, words, expanded)
                multiply_floats(
                    rows, columns, table, 0, 0 if streams else 1,
                    offset, min(blocks * job.block_size, job.depth - offset),
                    expanded, PANEL, expanded, out + place, job.columns, block + streams, nothing,
                    offset_if_given(bias, column) if final else nothing,
                    offset_if_given(residual, place) if final else nothing,
                    job.low if final else -math.inf, job.high if final else math.inf,
                )  # fmt: skip
        if address_of(activation):
            written = out + first * job.columns + start
            activate(activation, rows, stop - start, written, job.columns, scratch + job.registers)

    return multiply


multiply_2 = _block_routine(2)
multiply_4 = _block_routine(4)
multiply_8 = _block_routine(8)
