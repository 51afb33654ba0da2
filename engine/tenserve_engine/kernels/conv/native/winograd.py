"""3×3 convolution with up to four times fewer multiplications. Channels fill whole vectors."""

from collections.abc import Callable, Sequence

import numpy as np

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.maths import clamp
from tenserve_engine.device.jit.pointers import Floats, address_of, as_table, offset_if_given
from tenserve_engine.device.jit.tracing import Term, Variable, fma, loop, term, traced, when
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES, PANEL
from tenserve_engine.ir import Array
from tenserve_engine.kernels.conv.job import WINOGRAD, WinogradJob
from tenserve_engine.kernels.conv.transforms import transforms
from tenserve_engine.kernels.elementwise.native.formula import activate
from tenserve_engine.kernels.gemm.native.product import multiply_plainly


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


def _winograd_routine(side: int) -> Callable[..., None]:
    matrices = transforms(side)
    size = side + 2

    @traced
    def transform_patch(pixels: Term, channels: Term, half: Term, out: Term, stride: Term) -> None:
        with loop(0, channels, LANES) as channel:
            span, cell = Span(channel), Span()
            with loop(0, size) as across:
                column = [span.load(pixels[across + y * size]) for y in range(size)]
                for y, item in enumerate(_spread(matrices.start, column)):
                    cell.store(half + (across + y * size) * LANES, item)
            with loop(0, size) as down:
                line = [cell.load(half + (down * size + x) * LANES) for x in range(size)]
                for x, item in enumerate(_spread(matrices.start, line)):
                    span.store(out + (down * size + x) * stride, item)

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
        with loop(0, columns, LANES) as channel:
            span, cell = Span(channel), Span()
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
        pixels, table = as_table(scratch + job.pixels), as_table(scratch + job.table)
        registers = scratch + job.registers

        for tile in range(tiles):
            image = x + (first + tile) // (across * down) * job.image_stride
            top = (first + tile) // across % down * side - job.top
            left = (first + tile) % across * side - job.left
            for y in range(top, top + size):
                for at in range(left, left + size):
                    inside = 0 <= y < job.height and 0 <= at < job.width
                    pixel = image + y * job.line_stride + at * job.pixel_stride
                    pixels[(y - top) * size + at - left] = pixel if inside else zeros
            table[tile] = patches + tile * job.channels
            transform_patch(pixels, job.channels, half, table[tile], patch_stride)

        start = task % ranges * job.task_panels * PANEL
        for column in range(start, min(start + job.task_panels * PANEL, job.out_channels), PANEL):
            columns = min(PANEL, job.out_channels - column)
            for point in range(size * size):
                panel = panels + (column * size * size + point * PANEL) * job.channels
                multiply_plainly(
                    tiles, columns, table, point * patch_stride, job.channels,
                    panel, PANEL, panel + PANEL * job.channels, sums + point * sum_stride, PANEL,
                )  # fmt: skip
            for tile in range(tiles):
                top, left = (first + tile) // across % down * side, (first + tile) % across * side
                line = (first + tile) // (across * down) * job.out_height + top
                place = (line * job.out_width + left) * job.out_channels + column
                lines, count = min(side, job.out_height - top), min(side, job.out_width - left)
                finish_tile(
                    job, sums + tile * PANEL, sum_stride, half, lines, count, columns,
                    bias + column, offset_if_given(residual, place), out + place,
                )  # fmt: skip
                for y in range(lines if address_of(activation) else 0):
                    written = out + place + y * job.out_width * job.out_channels
                    activate(activation, count, columns, written, job.out_channels, registers)

    return convolve


convolve_2 = _winograd_routine(2)
convolve_4 = _winograd_routine(4)
