"""The microkernels: each gives the int32 sums of a block of rows with one panel of weights.

As in the float tile, rows are reached through a table of pointers, one for each tap and row. A word
holds four successive depths. Sums go to a block of scratch memory, where an epilogue finds them in
the L1 cache, so microkernels and epilogues need know nothing of each other.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from tenserve_engine.device.jit.compiler import inlined, routine
from tenserve_engine.device.jit.dots import (
    INT8,
    reinterpreted,
    saturating_dot,
    signed_dot,
    unsigned_dot,
)
from tenserve_engine.device.jit.pointers import Int32s, Table, address_of
from tenserve_engine.device.jit.tracing import (
    INT32,
    INT64,
    Term,
    Variable,
    at_most,
    builder,
    cases,
    loop,
    repeated,
    splat,
    traced,
    where,
)
from tenserve_engine.device.jit.vectors import Span, prefetch
from tenserve_engine.kernels.int8.job import HEADER_SIZE, OVERFLOW_SIZE, WIDTH, Header
from tenserve_engine.kernels.int8.microkernels import MICROKERNELS, Method, Microkernel, Tile

TOP_BITS = 0x80808080 - 2**32
"""The top bit of each byte of an int32."""
# This many steps of a panel take 24 KB, and stay in the L1 cache while all rows pass.
_MOST_STEPS = 96
_LINE = 16

_Accumulate: TypeAlias = Callable[[Term, Term], Term]
"""Takes a vector of sums and one of activations."""


def _multiplier(method: Method, weights: Term) -> _Accumulate:
    """Prepares one vector of weights, for all the rows that it meets."""
    if method is Method.UNSIGNED_DOT:
        return lambda total, x: unsigned_dot(total, x, weights)
    if method is Method.SIGNED_DOT:
        return lambda total, x: signed_dot(total, x ^ TOP_BITS, weights)
    if method is Method.SATURATING:
        return lambda total, x: saturating_dot(total, x, weights)
    # x ^ 128 is x - 128, and x ^ 127 is the negative of that, less one.
    signed = reinterpreted(weights, INT8)
    magnitudes = reinterpreted(where(signed < 0, -signed, signed), INT32)
    flips = reinterpreted(where(signed < 0, Term(INT8(127)), -128), INT32)
    return lambda total, x: saturating_dot(total, magnitudes, x ^ flips)


def _starter(tile: Tile) -> Callable[..., Any]:
    @traced
    def write_starts(panel: Term, zero_point: Term, starts: Term) -> None:
        """Each sum starts from its bias, and makes up for the zero point and for the method."""
        with loop(0, WIDTH, tile.lanes) as column:
            place = Span(column, tile.lanes)
            header = {row: place.load(panel + row * WIDTH) for row in Header}
            centering = header[Header.CENTERED_SUM] * zero_point.converted("trunc", INT32)
            start = header[Header.INTEGER_BIAS] - centering
            if tile.method in (Method.SIGNED_DOT, Method.SIGN_MOVED):
                start += header[Header.SUM] << 7
            if tile.method is Method.SIGN_MOVED:
                start -= header[Header.NEGATIVE_SUM]
            place.store(starts, start)

    return write_starts


def _as_words(pointer: Term) -> Term:
    return Term(builder().bitcast(pointer.value, INT32.as_pointer()))


def _accumulator(tile: Tile, is_channelwise: bool) -> Callable[..., Any]:
    lanes, width = tile.lanes, tile.lanes * tile.vectors

    @traced
    def accumulate(
        rows: Term,
        columns: Term,
        table: Term,
        taps: Term,
        first_word: Term,
        words: Term,
        weights: Term,
        ahead_step: Term,
        starts: Term,
        starts_stride: Term,
        sums: Term,
    ) -> None:
        """One block of steps. The block after it is fetched meanwhile, `ahead_step` at a time."""
        upcoming = Variable(weights + taps * words * WIDTH)

        def sweep(row: Term, column: Term, totals: list[list[Variable]]) -> None:
            places = [Span(vector * lanes, lanes) for vector in range(len(totals[0]))]
            step = Variable(weights + column)

            def take_step(activations: Callable[[int, Span], Term]) -> None:
                multipliers = [_multiplier(tile.method, at.load(step.now)) for at in places]
                for line, row_totals in enumerate(totals):
                    for at, multiply, total in zip(places, multipliers, row_totals, strict=True):
                        total.now = multiply(total.now, activations(line, at))
                step.now += WIDTH

            with loop(0, taps) as tap:
                lines = [_as_words(table[tap * rows + row + i]) for i in range(len(totals))]
                if is_channelwise:
                    take_step(lambda line, at: at.load(lines[line] + column))
                    return
                with loop(first_word, first_word + words) as word:
                    # Few rows are bound by memory, and need a hint for every line.
                    for hint in range(0, width, _LINE * (1 if len(totals) < tile.rows else 2)):
                        prefetch(upcoming.now, hint)
                    upcoming.now += ahead_step
                    broadcasts = [_broadcast(line + word, lanes) for line in lines]
                    take_step(lambda line, _: broadcasts[line])

        def sum_tile(row: Term, column: Term, height: int, vectors: int) -> None:
            places = [Span(column + vector * lanes, lanes) for vector in range(vectors)]
            lines = [row + line for line in range(height)]
            totals = [
                [Variable(at.load(starts + line * starts_stride)) for at in places]
                for line in lines
            ]
            sweep(row, column, totals)
            for line, row_totals in zip(lines, totals, strict=True):
                for at, total in zip(places, row_totals, strict=True):
                    at.store(sums + line * WIDTH, total.now)

        row = Variable(0)
        with repeated(lambda: row.now < rows):
            # The last two tiles share their rows, since a very low one cannot fill the pipeline.
            left = rows - row.now
            is_shared = (left > tile.rows) & (left < 2 * tile.rows)
            height = where(is_shared, (left + 1) >> 1, at_most(left, tile.rows))
            with loop(0, columns, width) as column:
                needed = at_most((columns - column + (lanes - 1)) / lanes, tile.vectors)
                for vectors in cases(needed, list(range(1, tile.vectors + 1))):
                    for lines in cases(height, list(range(1, tile.rows + 1))):
                        sum_tile(row.now, column, lines, vectors)
            row.now += height

    return accumulate


def _broadcast(word: Term, lanes: int) -> Term:
    return splat(Term(builder().load(word.value, align=1)), lanes)


def _block_function(tile: Tile, is_channelwise: bool) -> Callable[..., None]:
    write_starts, accumulate = _starter(tile), _accumulator(tile, is_channelwise)
    tile_rows, tile_width = tile.rows, tile.lanes * tile.vectors

    @inlined
    def sum_block(
        rows: int,
        columns: int,
        table: Table,
        taps: int,
        words: int,
        panel: Int32s,
        zero_point: int,
        sums: Int32s,
    ) -> None:
        starts, starts_stride, weights = sums + rows * WIDTH, 0, panel + HEADER_SIZE
        write_starts(panel, zero_point, starts)
        if is_channelwise:
            accumulate(rows, columns, table, taps, 0, 1, weights, 0, starts, 0, sums)
            return
        sweeps = (rows + tile_rows - 1) // tile_rows * ((columns + tile_width - 1) // tile_width)
        ahead_step = (WIDTH + sweeps - 1) // sweeps
        tap_block, word_block = taps, words
        if taps * words > _MOST_STEPS:
            parts = (words + _MOST_STEPS - 1) // _MOST_STEPS
            tap_block, word_block = max(_MOST_STEPS // words, 1), (words + parts - 1) // parts
        for tap in range(0, taps, max(tap_block, 1)):
            for word in range(0, words, max(word_block, 1)):
                accumulate(
                    rows, columns, table + tap * rows, min(tap_block, taps - tap),
                    word, min(word_block, words - word), weights + (tap * words + word) * WIDTH,
                    ahead_step, starts, starts_stride, sums,
                )  # fmt: skip
                starts, starts_stride = sums, WIDTH

    return sum_block


def _mender(lanes: int) -> Callable[..., Any]:
    @traced
    def mend(overflows: Term, columns: Term, weights: Term, sums: Term) -> None:
        """Replace each listed word's products by those of two halves that cannot overflow."""
        with loop(0, overflows[0].converted("sext", INT64)) as index:
            entry = overflows + (index * OVERFLOW_SIZE + 1)
            row, step = (entry[field].converted("sext", INT64) for field in (0, 1))
            x = splat(entry[2], lanes)
            with loop(0, columns, lanes) as column:
                place = Span(column, lanes)
                weight, total = place.load(weights + step * WIDTH), place.load(sums + row * WIDTH)
                total = saturating_dot(total, x & TOP_BITS, weight)
                total = saturating_dot(total, x & ~TOP_BITS, weight)
                place.store(sums + row * WIDTH, total - saturating_dot(x & 0, x, weight))

    return mend


def _microkernel_routine(microkernel: Microkernel, is_channelwise: bool) -> Callable[..., None]:
    saturating = None if is_channelwise else microkernel.saturating
    sum_exactly = _block_function(microkernel.exact, is_channelwise)
    sum_quickly = _block_function(saturating, False) if saturating else sum_exactly
    saturates, mend = saturating is not None, _mender(microkernel.exact.lanes)

    def multiply(
        rows: int,
        columns: int,
        table: Table,
        taps: int,
        words: int,
        panel: Int32s,
        zero_point: int,
        overflows: Int32s,
        sums: Int32s,
    ) -> None:
        """Fill `sums`, which is [rows + 1, WIDTH], from `table`, which is [taps, rows].

        `overflows` is null, or lists every word of the input that could saturate a pair's sum.
        A channelwise routine reads a word for each column at each tap.
        """
        if saturates and address_of(overflows):
            sum_quickly(rows, columns, table, taps, words, panel, zero_point, sums)
            mend(overflows, columns, panel + HEADER_SIZE, sums)
        else:
            sum_exactly(rows, columns, table, taps, words, panel, zero_point, sums)

    multiply.__name__ = microkernel.routine(is_channelwise).rpartition(".")[2]
    return routine(multiply)


MULTIPLY = {each: _microkernel_routine(each, is_channelwise=False) for each in MICROKERNELS}
CHANNELWISE = {each: _microkernel_routine(each, is_channelwise=True) for each in MICROKERNELS}
