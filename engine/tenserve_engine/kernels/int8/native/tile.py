"""The microkernels: each gives the int32 sums of a block of rows with one panel of weights.

As in the float tile, rows are reached through a table of pointers, one for each tap and row. A word
holds four successive depths. Sums go to a block of scratch memory, where an epilogue finds them in
the L1 cache, so microkernels and epilogues need know nothing of each other.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

from tenserve_engine.device.jit.compiler import routine
from tenserve_engine.device.jit.dots import (
    INT8,
    reinterpreted,
    saturating_dot,
    saturating_pairs,
    signed_dot,
    unsigned_dot,
    widened_pairs,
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
    splat,
    traced,
    where,
)
from tenserve_engine.device.jit.vectors import Span, prefetch
from tenserve_engine.device.target import CACHE_LINE
from tenserve_engine.kernels.int8.job import HEADER_SIZE, OVERFLOW_SIZE, WIDTH, Header
from tenserve_engine.kernels.int8.microkernels import MICROKERNELS, Method, Microkernel, Tile

_TOP_BITS = 0x80808080 - 2**32
# This many steps of a panel take 24 KB, and stay in the L1 cache while all rows pass.
_MOST_STEPS = 96

_Accumulate: TypeAlias = Callable[[Term, Sequence[Term]], Term]
"""Takes a vector of sums, and one of activations for each of the tile's words."""


def _multiplier(method: Method, weights: Sequence[Term]) -> _Accumulate:
    """Prepares a vector of weights for each of the tile's words, once for all its rows."""
    if method is Method.SATURATING:
        return lambda total, x: (
            total + widened_pairs(reduce(Term.__add__, map(saturating_pairs, x, weights)))
        )
    (weight,) = weights
    if method is Method.UNSIGNED_DOT:
        return lambda total, x: unsigned_dot(total, x[0], weight)
    if method is Method.SIGNED_DOT:
        return lambda total, x: signed_dot(total, x[0] ^ _TOP_BITS, weight)
    # x ^ 128 is x - 128, and x ^ 127 is the negative of that, less one.
    signed = reinterpreted(weight, INT8)
    magnitudes = reinterpreted(where(signed < 0, -signed, signed), INT32)
    flips = reinterpreted(where(signed < 0, Term(INT8(127)), -128), INT32)
    return lambda total, x: saturating_dot(total, magnitudes, x[0] ^ flips)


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
    heights = [tile.rows, *(height for height in (4, 2, 1) if height < tile.rows)]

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

            def take_step(activations: Callable[[int], list[list[Term]]]) -> None:
                """A row's activations are loaded just before their use, or registers run out."""
                steps = [step.now + word * WIDTH for word in range(tile.words)]
                multipliers = [_multiplier(tile.method, list(map(at.load, steps))) for at in places]
                for line, row_totals in enumerate(totals):
                    for x, add, total in zip(
                        activations(line), multipliers, row_totals, strict=True
                    ):
                        total.now = add(total.now, x)
                step.now += tile.words * WIDTH

            with loop(0, taps) as tap:
                lines = [_as_words(table[tap * rows + row + i]) for i in range(len(totals))]
                if is_channelwise:
                    take_step(lambda line: [[at.load(lines[line] + column)] for at in places])
                    return
                with loop(first_word, first_word + words, tile.words) as word:
                    # Few rows are bound by memory, and need a hint for every line.
                    spacing = CACHE_LINE * (1 if len(totals) < tile.rows else 2)
                    for hint in range(0, width * tile.words, spacing):
                        prefetch(upcoming.now, hint)
                    upcoming.now += ahead_step * tile.words
                    take_step(lambda line: [_broadcast(lines[line] + word, tile)] * len(places))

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

        with loop(0, columns, width) as column:
            needed = at_most((columns - column + (lanes - 1)) / lanes, tile.vectors)
            for vectors in cases(needed, list(range(1, tile.vectors + 1))):
                done = Variable(0)
                for height in heights:
                    with loop(done.now, rows - (height - 1), height) as row:
                        sum_tile(row, column, height, vectors)
                        done.now = row + height

    return accumulate


def _broadcast(first: Term, tile: Tile) -> list[Term]:
    words = (Term(builder().load((first + word).value, align=1)) for word in range(tile.words))
    return [splat(word, tile.lanes) for word in words]


def _block_function(tile: Tile, is_channelwise: bool) -> Callable[..., None]:
    write_starts, accumulate = _starter(tile), _accumulator(tile, is_channelwise)
    tile_rows, tile_width = tile.rows, tile.lanes * tile.vectors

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
            tap_block = max(_MOST_STEPS // words, 1)
            word_block = (words + 2 * parts - 1) // (2 * parts) * 2
        for tap in range(0, taps, max(tap_block, 1)):
            for word in range(0, words, max(word_block, 1)):
                accumulate(
                    rows, columns, table + tap * rows, min(tap_block, taps - tap),
                    word, min(word_block, words - word), weights + (tap * words + word) * WIDTH,
                    ahead_step, starts, starts_stride, sums,
                )  # fmt: skip
                starts, starts_stride = sums, WIDTH

    name = (
        tile.method.name.lower(),
        *map(str, tile[1:]),
        "channelwise" if is_channelwise else "full",
    )
    sum_block.__name__ = "_".join(name)
    return routine(sum_block)


def _mender(tile: Tile) -> Callable[..., Any]:
    @traced
    def mend(
        overflows: Term,
        rows: Term,
        columns: Term,
        table: Term,
        words: Term,
        panel: Term,
        sums: Term,
    ) -> None:
        """Replace each listed group's products by those of halves that cannot overflow."""
        with loop(1, overflows[0].converted("sext", INT64) + 1) as index:
            entry = overflows + index * OVERFLOW_SIZE
            row, tap, word = (entry[at].converted("sext", INT64) for at in range(OVERFLOW_SIZE))
            x = _broadcast(_as_words(table[tap * rows + row]) + word, tile)
            first = panel + ((tap * words + word) * WIDTH + HEADER_SIZE)
            with loop(0, columns, tile.lanes) as column:
                place = Span(column, tile.lanes)
                weights = [place.load(first + step * WIDTH) for step in range(tile.words)]
                total = place.load(sums + row * WIDTH)
                total -= _multiplier(tile.method, weights)(total & 0, x)
                for levels, weight in zip(x, weights, strict=True):
                    total = saturating_dot(total, levels & _TOP_BITS, weight)
                    total = saturating_dot(total, levels & ~_TOP_BITS, weight)
                place.store(sums + row * WIDTH, total)

    return mend


def _microkernel_routine(microkernel: Microkernel, is_channelwise: bool) -> Callable[..., None]:
    saturates = bool(microkernel.saturating) and not is_channelwise
    sum_exactly = _block_function(microkernel.exact, is_channelwise)
    # Where there are no saturating tiles, numba drops the branches that would call these.
    single, double = microkernel.saturating or [microkernel.exact] * 2
    sum_singly, sum_doubly = (_block_function(tile, False) for tile in (single, double))
    mend_singles, mend_doubles = _mender(single), _mender(double)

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

        `overflows` is null, or lists every group of words whose int16 sums could overflow.
        A channelwise routine reads a word for each column at each tap.
        """
        if not saturates or not address_of(overflows):
            sum_exactly(rows, columns, table, taps, words, panel, zero_point, sums)
        elif overflows[1] == 1:
            sum_singly(rows, columns, table, taps, words, panel, zero_point, sums)
            mend_singles(overflows, rows, columns, table, words, panel, sums)
        else:
            sum_doubly(rows, columns, table, taps, words, panel, zero_point, sums)
            mend_doubles(overflows, rows, columns, table, words, panel, sums)

    multiply.__name__ = microkernel.routine(is_channelwise).rpartition(".")[2]
    return routine(multiply)


MULTIPLY = {each: _microkernel_routine(each, is_channelwise=False) for each in MICROKERNELS}
CHANNELWISE = {each: _microkernel_routine(each, is_channelwise=True) for each in MICROKERNELS}
