"""The register tile under every matrix product and convolution.

Rows of the left operand are reached through a table of pointers, one for each row and each tap
(position of the window), so a convolution copies no patches. Every sum runs over depth in one
order, so a row's bits do not depend on the rows beside it.
"""

from collections.abc import Callable

from tenserve_engine.device.jit.compiler import routine
from tenserve_engine.device.jit.maths import clamp
from tenserve_engine.device.jit.pointers import Floats, Table, offset_if_given
from tenserve_engine.device.jit.tracing import (
    Term,
    Variable,
    both_ways,
    cases,
    fma,
    loop,
    splat,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import Span, prefetch
from tenserve_engine.device.target import CACHE_LINE, LANES, PANEL, TILE_ROWS, TILE_VECTORS
from tenserve_engine.kernels.gemm.job import STREAMED_PANELS

_UNROLL = 4


class _NextTile:
    """Prefetches the output and the residual of the tile below the one being computed."""

    def __init__(
        self, height: int, vectors: int, steps: Term, out: Term, residual: Term, stride: Term
    ) -> None:
        self._out, self._residual, self._stride = out, residual, stride
        self._lines = range(0, vectors * LANES, CACHE_LINE)
        # A wide tile has more lines than can be in flight at once, so they go a row at a time.
        self._is_gradual = PANEL > CACHE_LINE and height == TILE_ROWS
        if self._is_gradual:
            self._row, self._wait = Variable(height), Variable(0)
            self._period = (steps + (height - 1)) / height
        else:
            for row in range(height, 2 * height):
                prefetch(where(residual.given, residual, out), stride * row)

    def advance(self, steps: int) -> None:
        """Emit the prefetches that fall due in the next `steps` of the depth."""
        if not self._is_gradual:
            return
        with when(self._wait.now < 1):
            start = self._row.now * self._stride
            for line in self._lines:
                prefetch(self._out + start, line)
            with when(self._residual.given):
                for line in self._lines:
                    prefetch(self._residual + start, line)
            self._row.now += 1
            self._wait.now += self._period
        self._wait.now -= steps


@traced
def _tile(
    rows: Term,
    columns: Term,
    table: Term,
    table_stride: Term,
    taps: Term,
    offset: Term,
    depth: Term,
    panel: Term,
    panel_stride: Term,
    ahead: Term,
    ahead_step: Term,
    out: Term,
    out_stride: Term,
    resumes: Term,
    bias: Term,
    residual: Term,
    low: Term,
    high: Term,
) -> None:
    def accumulate(sums: list[list[Variable]]) -> None:
        weights, upcoming = Variable(panel), Variable(ahead)
        next_tile = _NextTile(len(sums), len(sums[0]), taps * depth, out, residual, out_stride)
        with loop(0, taps) as tap:
            lines = [table[tap * table_stride + row] + offset for row in range(len(sums))]
            whole = depth & -_UNROLL
            for start, stop, count in (0, whole, _UNROLL), (whole, depth, 1):
                with loop(start, stop, count) as index:
                    if count > 1:
                        next_tile.advance(count)
                    for step in range(count):
                        # Few rows are bound by memory and need a hint for every line.
                        if step == 0 or len(sums) < TILE_ROWS:
                            for line in range(0, PANEL, CACHE_LINE):
                                prefetch(upcoming.now, ahead_step * step + line)
                        vectors = [Span(v * LANES).load(weights.now) for v in range(len(sums[0]))]
                        for source, row_sums in zip(lines, sums, strict=True):
                            x = source[index + step]
                            for weight, total in zip(vectors, row_sums, strict=True):
                                total.now = fma(x, weight, total.now)
                        weights.now += panel_stride
                    upcoming.now += ahead_step * count

    def finish(sums: list[list[Variable]], places: list[Span]) -> None:
        def update(change: Callable[[int, Span, Term], Term]) -> None:
            for row, row_sums in enumerate(sums):
                for place, total in zip(places, row_sums, strict=True):
                    total.now = change(row, place, total.now)

        with when(bias.given):
            update(lambda _, at, x: x + at.load(bias))
        with when(residual.given):
            update(lambda row, at, x: x + at.load(residual + out_stride * row))
        with when(where(low > -float("inf"), 1, where(high < float("inf"), 1, 0)) > 0):
            update(lambda _, __, x: clamp(x, low, high))
        for row, row_sums in enumerate(sums):
            for place, total in zip(places, row_sums, strict=True):
                place.store(out + out_stride * row, total.now)

    for vectors in cases((columns + (LANES - 1)) / LANES, list(range(1, TILE_VECTORS + 1))):
        places = [Span(vector * LANES) for vector in range(vectors)]
        last = (vectors - 1) * LANES
        for height in cases(rows, list(range(1, TILE_ROWS + 1))):
            sums = [[Variable(splat(0.0)) for _ in places] for _ in range(height)]
            with when(resumes > 0):
                for row, row_sums in enumerate(sums):
                    for place, total in zip(places, row_sums, strict=True):
                        total.now = place.load(out + out_stride * row)
            accumulate(sums)
            for whole in both_ways(columns.equals(vectors * LANES)):
                finish(
                    sums,
                    places if whole else [*places[:-1], Span.partial(last, columns - last)],
                )


@routine
def multiply_floats(
    rows: int,
    columns: int,
    table: Table,
    table_stride: int,
    taps: int,
    offset: int,
    depth: int,
    panel: Floats,
    panel_stride: int,
    ahead: Floats,
    out: Floats,
    out_stride: int,
    resumes: int,
    bias: Floats,
    residual: Floats,
    low: float,
    high: float,
) -> None:
    """Multiply rows by one panel, fetching the panel at `ahead` in the meantime.

    With `resumes`, sums start from `out`, which must be readable for a vector past its end.
    `bias` and `residual` may be null.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    share = (PANEL + tiles - 1) // tiles
    row = 0
    for index in range(tiles):
        # The last two tiles share their rows, since a very low one cannot fill the pipeline.
        left = rows - row
        height = min(left, TILE_ROWS) if tiles - index != 2 else (left + 1) // 2
        start = row * out_stride
        _tile(
            height, columns, table + row, table_stride, taps, offset, depth,
            panel, panel_stride, ahead + index * share * taps * depth, share,
            out + start, out_stride, resumes,
            bias, offset_if_given(residual, start), low, high,
        )  # fmt: skip
        row += height


@traced
def _streamed_tile(
    rows: Term, table: Term, depth: Term, panels: Term, out: Term, stride: Term
) -> None:
    for height in cases(rows, list(STREAMED_PANELS)):
        columns = range(0, STREAMED_PANELS[height] * PANEL, LANES)
        sums = [[Variable(splat(0.0)) for _ in range(height)] for _ in columns]
        lines = [table[row] for row in range(height)]
        with loop(0, depth) as index:
            for column, column_sums in zip(columns, sums, strict=True):
                panel = panels + depth * (column - column % PANEL)
                weight = Span(index * PANEL + column % PANEL).load(panel)
                for source, total in zip(lines, column_sums, strict=True):
                    total.now = fma(source[index], weight, total.now)
        for column, column_sums in zip(columns, sums, strict=True):
            for row, total in enumerate(column_sums):
                Span(column).store(out + stride * row, total.now)


@routine
def stream_floats(
    rows: int, table: Table, depth: int, panels: Floats, out: Floats, stride: int
) -> None:
    """Multiply very few rows by several panels at once, which memory delivers faster."""
    _streamed_tile(rows, table, depth, panels, out, stride)
