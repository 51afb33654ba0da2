"""Products with weights that stay narrow until they are in a register or the L1 cache.

A panel is a series of blocks, made of lines of `PANEL` 32-bit words. A quantized block has a line
of scales, a line of offsets, and then words that hold successive depths, lowest bits first. A block
of 16-bit floats is one line, which holds one depth's columns and then the next depth's.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from llvmlite import ir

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
    builder,
    cases,
    fma,
    loop,
    splat,
    traced,
)
from tenserve_engine.device.jit.vectors import Span, prefetch
from tenserve_engine.device.target import CACHE_LINE, LANES, PANEL, TILE_ROWS
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.gemm.native.tile import multiply_floats
from tenserve_engine.kernels.nbits.job import BLOCK_PRODUCTS, BlockProductJob

_VECTORS = [Span(column) for column in range(0, PANEL, LANES)]
_HEADER_LINES = 2
_AHEAD = 1024


_Lines: TypeAlias = Iterator[tuple[Term, list[Term]]]
"""Emits the body of the caller's `for` for each depth, with its line of weights as vectors."""


def _fetch_ahead(line: Term) -> Term:
    for offset in range(0, PANEL, CACHE_LINE):
        prefetch(line, _AHEAD + offset)
    return line


def _quantized(bits: int, panel: Term, blocks: Term, block_lines: Term) -> _Lines:
    fields, words = 32 // bits, block_lines - _HEADER_LINES

    def line_at(pointer: Term) -> list[Term]:
        line = _fetch_ahead(pointer)
        return [vector.load(line) for vector in _VECTORS]

    with loop(0, blocks) as block:
        start = panel + block * block_lines * PANEL
        scales, offsets = line_at(start), line_at(start + PANEL)
        with loop(0, words) as word:
            codes = [x.bits_as(INT32) for x in line_at(start + (word + _HEADER_LINES) * PANEL)]
            for field in range(fields):
                integers = ((x >> bits * field) & 2**bits - 1 for x in codes)
                levels = (x.converted("sitofp", FLOAT) for x in integers)
                depth = (block * words + word) * fields + field
                yield depth, list(map(fma, levels, scales, offsets))


def _halves(widen: Callable[[Term], Term], panel: Term, blocks: Term, _: Term) -> _Lines:
    with loop(0, blocks) as block:
        line = _fetch_ahead(panel + block * PANEL)
        halves = Term(builder().bitcast(line.value, ir.IntType(16).as_pointer()))
        for second in range(2):
            yield block * 2 + second, [widen(v.load(halves + second * PANEL)) for v in _VECTORS]


_FORMATS: dict[str, Callable[[Term, Term, Term], _Lines]] = {
    **{f"uint{bits}": partial(_quantized, bits) for bits in (2, 4, 8)},
    "float16": partial(_halves, lambda x: x.bits_as(ir.HalfType()).converted("fpext", FLOAT)),
    "bfloat16": partial(_halves, lambda x: (x.converted("zext", INT32) << 16).bits_as(FLOAT)),
}


def _block_routine(name: str) -> Callable[..., None]:
    weights_of = _FORMATS[name]

    @traced
    def expand(panel: Term, blocks: Term, block_lines: Term, out: Term) -> None:
        for depth, line in weights_of(panel, blocks, block_lines):
            for vector, weight in zip(_VECTORS, line, strict=True):
                vector.store(out + depth * PANEL, weight)

    @traced
    def stream(
        rows: Term,
        table: Term,
        panel: Term,
        blocks: Term,
        block_lines: Term,
        out: Term,
        stride: Term,
    ) -> None:
        """Multiply a few rows as the weights are expanded, to the same bits as the tile."""
        for height in cases(rows, list(range(1, TILE_ROWS + 1))):
            sources = [table[row] for row in range(height)]
            sums = [[Variable(splat(0.0)) for _ in _VECTORS] for _ in sources]
            for depth, line in weights_of(panel, blocks, block_lines):
                for source, row_sums in zip(sources, sums, strict=True):
                    for weight, total in zip(line, row_sums, strict=True):
                        total.now = fma(source[depth], weight, total.now)
            for row, row_sums in enumerate(sums):
                for vector, total in zip(_VECTORS, row_sums, strict=True):
                    vector.store(out + stride * row, total.now)

    @implements(BLOCK_PRODUCTS[name])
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
        lines, nothing = job.block_lines, as_floats(0)
        expanded = scratch + job.expanded
        table = as_table(scratch + job.table)
        for row in range(rows):
            table[row] = x + (first + row) * job.row_stride
        height = rows if rows <= TILE_ROWS else (rows + 1) // 2
        for block in range(0, job.blocks, max(job.blocks_at_once, 1)):
            blocks = min(job.blocks_at_once, job.blocks - block)
            offset, final = block * job.block_size, block + blocks == job.blocks
            for column in range(start, stop, PANEL):
                columns, place = min(PANEL, stop - column), first * job.columns + column
                panel = panels + (column * job.blocks + block * PANEL) * lines
                streams = job.streams and columns == PANEL
                for row in range(0, rows if streams else 0, max(height, 1)):
                    sums = out + place + row * job.columns
                    count = min(height, rows - row)
                    stream(count, table + row, panel, blocks, lines, sums, job.columns)
                if not streams:
                    expand(panel, blocks, lines, expanded)
                following = panel + job.blocks * lines * PANEL
                if column + PANEL >= stop and not final:
                    following = panels + (start * job.blocks + (block + blocks) * PANEL) * lines
                multiply_floats(
                    rows, columns, table, 0, 0 if streams else 1,
                    offset, min(blocks * job.block_size, job.depth - offset),
                    expanded, PANEL, following,
                    out + place, job.columns, block + streams,
                    offset_if_given(bias, column) if final else nothing,
                    offset_if_given(residual, place) if final else nothing,
                    job.low if final else -math.inf, job.high if final else math.inf,
                )  # fmt: skip
        if address_of(activation):
            written = out + first * job.columns + start
            activate(activation, rows, stop - start, written, job.columns, scratch + job.registers)

    return multiply


for _name in _FORMATS:
    _block_routine(_name)
