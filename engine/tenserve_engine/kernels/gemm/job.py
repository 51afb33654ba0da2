"""Jobs for the kernels that slide a window over channels-last images."""

from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple, Self

from tenserve_engine.device.routine import (
    FORMULA_SCRATCH,
    ChannelwiseJob,
    Job,
    ProductJob,
    WindowJob,
    WinogradJob,
)
from tenserve_engine.device.target import LANES, PANEL, STREAMED_PANELS, TILE_ROWS
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Layout, steps_over
from tenserve_engine.kernels.partition import (
    CACHED_ELEMENTS,
    DEPTH_BLOCK,
    cut_product,
    even_share,
    wanted_tasks,
)
from tenserve_engine.ops.nn.windows import Geometry

_MOST_TAPS_LOCATED = 2**16
_CHANNELWISE_COST = 4
_WINDOW_FIELDS = [field.name for field in fields(WindowJob)[len(fields(Job)) :]]


def channels_last(x: Array) -> Array:
    """A view of [N, C, H, W] or [N, C, W] as [N, H, W, C]."""
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x.transpose(0, 2, 1)[:, None]


def channels_first(out: Array, rank: int) -> Array:
    return out.transpose(0, 3, 1, 2) if rank == 4 else out[:, 0].transpose(0, 2, 1)


class Sweep(NamedTuple):
    """A window over an [image, line, pixel, channel] array. Pairs are (lines, pixels)."""

    source: Layout
    out: Ints
    out_channels: int
    bounds: tuple[float, float]
    kernel: Ints = (1, 1)
    strides: Ints = (1, 1)
    dilations: Ints = (1, 1)
    before: Ints = (0, 0)

    @classmethod
    def of(
        cls, source: Layout, geometry: Geometry, out_channels: int, bounds: tuple[float, float]
    ) -> Self:
        """One spatial axis becomes a single line."""
        sizes = geometry.windows, geometry.kernel, geometry.strides, geometry.dilations
        out, kernel, strides, dilations = ((1, *pair)[-2:] for pair in sizes)
        before = (0, *geometry.before)[-2:]
        return cls(source, out, out_channels, bounds, kernel, strides, dilations, before)

    @property
    def pixels(self) -> int:
        return self.source[0][0] * self.out[0] * self.out[1]

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def job_fields(self) -> dict[str, Any]:
        """Those that `WindowJob` declares, in its order."""
        shape = self.source[0]
        values = (
            *(*shape[:3], *steps_over(shape, self.source)[:3], *self.out, self.out_channels),
            *(*self.kernel, *self.strides, *self.dilations, *self.before, *self.bounds),
        )
        return dict(zip(_WINDOW_FIELDS, values, strict=True))


def product_job(threads: int, sweep: Sweep, depth: int, groups: int = 1) -> ProductJob:
    rows, width = sweep.pixels, sweep.out_channels // groups
    # A single tile reads each weight once, so blocks would only break up the stream.
    most_depth = sweep.taps * depth if rows <= TILE_ROWS else DEPTH_BLOCK
    depth_block = even_share(depth, most_depth, 16)
    streamed = STREAMED_PANELS.get(rows, 0) if sweep.taps == 1 else 0
    tap_block = even_share(sweep.taps, most_depth // depth)
    cost = max(rows, 4) * sweep.taps * depth * sweep.out_channels
    wanted = wanted_tasks(cost, threads)
    task_rows, task_panels = cut_product(
        rows, width, tap_block * depth_block, ceil_divide(wanted, groups)
    )
    task_rows = max(1, min(task_rows, _MOST_TAPS_LOCATED // sweep.taps))
    task_panels = round_up(task_panels, streamed or 1)
    return ProductJob(
        tasks=ceil_divide(rows, task_rows) * groups * ceil_divide(width, task_panels * PANEL),
        cost=cost,
        scratch=FORMULA_SCRATCH + 2 * task_rows * sweep.taps,
        groups=groups,
        depth=depth,
        depth_block=depth_block,
        tap_block=tap_block,
        streamed=streamed,
        task_rows=task_rows,
        task_panels=task_panels,
        **sweep.job_fields(),
    )


@lru_cache(maxsize=PLANS_KEPT)
def dense_job(
    threads: int, rows: int, stride: int, depth: int, columns: int, bounds: tuple[float, float]
) -> ProductJob:
    source = (1, 1, rows, depth), (0, 0, 4 * stride, 4)
    return product_job(threads, Sweep(source, (1, rows), columns, bounds), depth)


def channelwise_job(threads: int, sweep: Sweep, **padding: int) -> ChannelwiseJob:
    cost = sweep.pixels * sweep.taps * sweep.out_channels * _CHANNELWISE_COST
    wanted = wanted_tasks(cost, threads)
    lines, width = sweep.source[0][0] * sweep.out[0], sweep.out[1]
    task_lines = ceil_divide(lines, wanted)
    most = min(
        ceil_divide(width, ceil_divide(wanted, lines)), CACHED_ELEMENTS // sweep.out_channels
    )
    task_width = even_share(width, most, 4)
    return ChannelwiseJob(
        tasks=ceil_divide(lines, task_lines) * ceil_divide(width, task_width),
        cost=cost,
        scratch=FORMULA_SCRATCH,
        task_width=task_width,
        task_lines=task_lines,
        **padding,
        **sweep.job_fields(),
    )


def winograd_job(threads: int, sweep: Sweep, side: int) -> WinogradJob:
    (images, _, _, channels), points = sweep.source[0], (side + 2) ** 2
    tiles = images * ceil_divide(sweep.out[0], side) * ceil_divide(sweep.out[1], side)
    panels = ceil_divide(sweep.out_channels, PANEL)
    task_tiles = even_share(tiles, 4 * TILE_ROWS + 2, TILE_ROWS if tiles > 5 * TILE_ROWS else 1)
    blocks = ceil_divide(tiles, task_tiles)
    # Every range of panels transforms its tiles again, so there are only enough to share evenly.
    ranges = 1 if blocks % threads == 0 or blocks >= 4 * threads else min(panels, threads)
    task_panels = ceil_divide(panels, ranges)
    per_point = task_tiles * (channels + PANEL) + LANES + 34
    return WinogradJob(
        tasks=blocks * ceil_divide(panels, task_panels),
        cost=tiles * points * channels * sweep.out_channels,
        scratch=FORMULA_SCRATCH + points * per_point + 2 * task_tiles,
        channels=channels,
        task_tiles=task_tiles,
        task_panels=task_panels,
        **sweep.job_fields(),
    )
