"""3×3 convolution with up to four times fewer multiplications.

The transforms mix all pixels of a patch, so each output's rounding error follows the patch's
largest pixel, even one outside its own window. A tile whose patch holds an outlier, an infinity
or a NaN is therefore computed directly. A pixel's energy is the sum of its squared channels,
weighted by their gains. Every window holds one of the patch's four central pixels, so the least
of those bounds each window's energy from below.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from tenserve_engine.device.jit.compiler import implements, inlined, routine
from tenserve_engine.device.jit.maths import clamp
from tenserve_engine.device.jit.pointers import (
    Floats,
    Table,
    address_of,
    as_floats,
    as_int32s,
    as_table,
    offset_if_given,
)
from tenserve_engine.device.jit.tracing import (
    Term,
    Variable,
    at_most,
    fma,
    fold,
    loop,
    splat,
    term,
    traced,
    when,
)
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES, PANEL
from tenserve_engine.ir import Array
from tenserve_engine.kernels.conv.job import WINOGRAD, WinogradJob
from tenserve_engine.kernels.conv.transforms import transforms
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.gemm.native.tile import multiply_floats

# A patch may average this many times its least central energy, 16 times in amplitude.
_MOST_CONTRAST = 256
# Beyond this a sum of squares may have overflowed.
_MOST_ENERGY = 1e37


def _weighted_sum(factors: Array, items: Sequence[Term]) -> Term:
    pairs = [(float(f), item) for f, item in zip(factors, items, strict=True) if abs(f) > 1e-12]
    (factor, first), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, item in rest:
        total = total + item if factor == 1 else fma(item, factor, total)
    return total


def _spread(matrix: Array, items: Sequence[Term]) -> list[Term]:
    """`matrix @ items`. The rows for the points p and -p differ only in their odd terms' signs."""
    results = [_weighted_sum(matrix[0], items)]
    for row in matrix[1:-1:2]:
        even, odd = _weighted_sum(row[::2], items[::2]), _weighted_sum(row[1::2], items[1::2])
        results += [even + odd, even - odd]
    return [*results, _weighted_sum(matrix[-1], items)]


def _collect(matrix: Array, items: Sequence[Term]) -> list[Term]:
    """`matrix @ items`. Even rows add the items for p and -p, and odd rows subtract them."""
    pairs = list(zip(items[1:-1:2], items[2:-1:2], strict=True))
    folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _weighted_sum(
            np.array([row[0], *row[1:-1:2], row[-1]]), [items[0], *folded[i % 2], items[-1]]
        )
        for i, row in enumerate(matrix)
    ]


def _whole_vectors(count: Term) -> Iterator[Span]:
    """Emit the body of the caller's `for` over a run. The last vector overlaps the one before."""
    with loop(0, count, LANES) as offset:
        yield Span(at_most(offset, count - LANES))


@traced
def _least_energy(pixels: Term, down: Term, across: Term, channels: Term, gains: Term) -> Term:
    """The least energy of the four pixels at the corners of a rectangle in the table `pixels`."""
    corners = [pixels[offset] for offset in (term(0), across, down, down + across)]
    energies = [Variable(splat(0.0)) for _ in corners]
    for span in _whole_vectors(channels):
        for corner, energy in zip(corners, energies, strict=True):
            pixel = span.load(corner)
            energy.now = fma(pixel * pixel, span.load(gains), energy.now)
    return reduce(at_most, (fold(energy.now, operator.add) for energy in energies))


@inlined
def _central_pair(origin: int, side: int, limit: int) -> tuple[int, int]:
    """The two central lines of a patch, moved out of the padding: the first, and 0 or 1 more."""
    first = min(max(origin + side // 2, 0), limit - 1)
    return first - origin, min(max(origin + side // 2 + 1, 0), limit - 1) - first


@routine
def convolve_directly(
    job: WinogradJob,
    pixels: Table,
    size: int,
    lines: int,
    count: int,
    columns: int,
    panel: Floats,
    bias: Floats,
    residual: Floats,
    out: Floats,
) -> None:
    """Compute one tile for one panel, a line of the output and a line of the window at a time."""
    nothing = as_floats(0)
    for line in range(lines):
        place = line * job.out_width * job.out_channels
        for tap_y in range(3):
            weights, final = panel + tap_y * 3 * job.channels * PANEL, tap_y == 2
            multiply_floats(
                count, columns, pixels + (line + tap_y) * size, 1, 3, 0, job.channels,
                weights, PANEL, weights, out + place, job.out_channels, tap_y,
                bias if final else nothing,
                offset_if_given(residual, place) if final else nothing,
                job.low if final else -math.inf, job.high if final else math.inf,
            )  # fmt: skip


def _winograd_routine(side: int) -> Callable[..., None]:
    matrices = transforms(side)
    size = side + 2

    @traced
    def transform_patch(
        pixels: Term, channels: Term, gains: Term, half: Term, out: Term, stride: Term
    ) -> Term:
        """Write the patch's points, and return its energy."""
        energy = Variable(splat(0.0))
        for span in _whole_vectors(channels):
            cell = Span()
            squares = [Variable(splat(0.0)) for _ in range(2)]
            with loop(0, size) as across:
                column = [span.load(pixels[across + y * size]) for y in range(size)]
                for y, pixel in enumerate(column):
                    squares[y % 2].now = fma(pixel, pixel, squares[y % 2].now)
                for y, item in enumerate(_spread(matrices.start, column)):
                    cell.store(half + (across + y * size) * LANES, item)
            energy.now = fma(squares[0].now + squares[1].now, span.load(gains), energy.now)
            with loop(0, size) as down:
                line = [cell.load(half + (down * size + x) * LANES) for x in range(size)]
                for x, item in enumerate(_spread(matrices.start, line)):
                    span.store(out + (down * size + x) * stride, item)
        return fold(energy.now, operator.add)

    @traced
    def finish_tile(
        job: WinogradJob,
        sums: Term,
        stride: Term,
        half: Term,
        lines: Term,
        pixels: Term,
        columns: Term,
        bias: Term,
        residual: Term,
        out: Term,
    ) -> None:
        channels, width, low, high = term(job.out_channels), job.out_width, job.low, job.high
        for span in _whole_vectors(columns):
            cell = Span()
            with loop(0, size) as across:
                column = [span.load(sums + (across + y * size) * stride) for y in range(size)]
                for y, item in enumerate(_collect(matrices.finish, column)):
                    cell.store(half + (across + y * size) * LANES, item)
            with loop(0, lines) as down:
                line = [cell.load(half + (down * size + x) * LANES) for x in range(size)]
                for x, item in enumerate(_collect(matrices.finish, line)):
                    with when(pixels > x):
                        place = (down * width + x) * channels
                        total = Variable(item + span.load(bias))
                        with when(residual.given):
                            total.now += span.load(residual + place)
                        span.store(out + place, clamp(total.now, low, high))

    @implements(WINOGRAD[side])
    def convolve(
        job: WinogradJob,
        task: int,
        scratch: Floats,
        x: Floats,
        panels: Floats,
        direct_panels: Floats,
        gains: Floats,
        zeros: Floats,
        bias: Floats,
        residual: Floats,
        activation: Floats,
        out: Floats,
    ) -> None:
        """`panels` is [panel, point, channel, PANEL], a point being one of a patch's pixels."""
        across, down = (job.out_width + side - 1) // side, (job.out_height + side - 1) // side
        ranges = (job.out_channels + job.task_panels * PANEL - 1) // (job.task_panels * PANEL)
        first = task // ranges * job.task_tiles
        tiles = min(job.task_tiles, job.images * down * across - first)
        patch_stride, sum_stride = job.patch_stride, job.sum_stride
        half, patches, sums = scratch + job.half, scratch + job.patches, scratch + job.sums
        all_pixels, table = as_table(scratch + job.pixels), as_table(scratch + job.table)
        is_direct, registers = as_int32s(scratch + job.is_direct), scratch + job.registers

        any_even = False
        for tile in range(tiles):
            image = x + (first + tile) // (across * down) * job.image_stride
            top = (first + tile) // across % down * side - job.top
            left = (first + tile) % across * side - job.left
            pixels = all_pixels + tile * size * size
            for y in range(top, top + size):
                for at in range(left, left + size):
                    inside = 0 <= y < job.height and 0 <= at < job.width
                    pixel = image + y * job.line_stride + at * job.pixel_stride
                    pixels[(y - top) * size + at - left] = pixel if inside else zeros
            table[tile] = patches + tile * job.padded_channels
            energy = transform_patch(pixels, job.channels, gains, half, table[tile], patch_stride)
            y, more_lines = _central_pair(top, side, job.height)
            at, more = _central_pair(left, side, job.width)
            least = _least_energy(
                pixels + y * size + at, more_lines * size, more, job.channels, gains
            )
            is_even = energy <= min(least * size * size * _MOST_CONTRAST, _MOST_ENERGY)
            is_direct[tile], any_even = not is_even, any_even or is_even

        nothing = as_floats(0)
        start = task % ranges * job.task_panels * PANEL
        for column in range(start, min(start + job.task_panels * PANEL, job.out_channels), PANEL):
            columns = min(PANEL, job.out_channels - column)
            for point in range(size * size if any_even else 0):
                panel = panels + (column * size * size + point * PANEL) * job.channels
                for offset in range(0, job.channels, max(job.depth_block, 1)):
                    depth, block = (
                        min(job.depth_block, job.channels - offset),
                        panel + offset * PANEL,
                    )
                    multiply_floats(
                        tiles, columns, table, 0, 1, point * patch_stride + offset, depth,
                        block, PANEL, block + PANEL * depth, sums + point * sum_stride, PANEL,
                        offset, nothing, nothing, -math.inf, math.inf,
                    )  # fmt: skip
            for tile in range(tiles):
                top, left = (first + tile) // across % down * side, (first + tile) % across * side
                line = (first + tile) // (across * down) * job.out_height + top
                place = (line * job.out_width + left) * job.out_channels + column
                lines, count = min(side, job.out_height - top), min(side, job.out_width - left)
                extra = offset_if_given(residual, place)
                if is_direct[tile]:
                    convolve_directly(
                        job, all_pixels + tile * size * size, size, lines, count, columns,
                        direct_panels + column * 9 * job.channels,
                        bias + column, extra, out + place,
                    )  # fmt: skip
                else:
                    finish_tile(
                        job, sums + tile * PANEL, sum_stride, half, lines, count, columns,
                        bias + column, extra, out + place,
                    )  # fmt: skip
                for y in range(lines if address_of(activation) else 0):
                    written = out + place + y * job.out_width * job.out_channels
                    activate(activation, count, columns, written, job.out_channels, registers)

    return convolve


convolve_2 = _winograd_routine(2)
convolve_4 = _winograd_routine(4)
