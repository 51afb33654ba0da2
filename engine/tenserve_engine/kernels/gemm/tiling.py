"""Makes the jobs of products with packed weights. A convolution is one whose rows are pixels."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Job, Region, struct_fields
from tenserve_engine.device.target import LANES, PANEL, TILE_ROWS
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.gemm.job import STREAMED_PANELS, ProductJob, WindowJob
from tenserve_engine.kernels.partition import DEPTH_BLOCK, cut_product, even_share, wanted_tasks
from tenserve_engine.kernels.strides import Layout, steps_over
from tenserve_engine.ops.nn.windows import Geometry

_MOST_TAPS_LOCATED = 2**16
_WINDOW_FIELDS = list(struct_fields(WindowJob))[len(struct_fields(Job)) :]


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
        """The sweep of an operator's window. An input with one spatial axis is a single line."""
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
        """The values of the fields that `WindowJob` adds to `Job`."""
        shape = self.source[0]
        values = (
            *(*shape[:3], *steps_over(shape, self.source)[:3], *self.out, self.out_channels),
            *(*self.kernel, *self.strides, *self.dilations, *self.before, *self.bounds),
        )
        return dict(zip(_WINDOW_FIELDS, values, strict=True))


def tap_table(entries: int) -> Region:
    """The region for a table of addresses, with room to be filled a vector at a time."""
    return Region(entries + LANES, POINTER)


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
        table=tap_table(task_rows * sweep.taps),
        groups=groups,
        depth=depth,
        depth_block=depth_block,
        tap_block=tap_block,
        streamed=streamed,
        task_rows=task_rows,
        task_panels=task_panels,
        **sweep.job_fields(),
    )


@lru_cache(maxsize=JOBS_KEPT)
def dense_job(
    threads: int, rows: int, stride: int, depth: int, columns: int, bounds: tuple[float, float]
) -> ProductJob:
    """The job of a dense layer, whose rows are `stride` elements apart."""
    source = (1, 1, rows, depth), (0, 0, 4 * stride, 4)
    return product_job(threads, Sweep(source, (1, rows), columns, bounds), depth)
