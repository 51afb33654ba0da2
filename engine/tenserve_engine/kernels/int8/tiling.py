"""Cuts 8-bit products into blocks, whose sums fit the cache, and blocks into tasks."""

from functools import lru_cache
from typing import Any

from tenserve_engine.device.routine import JOBS_KEPT, Region
from tenserve_engine.device.target import LANES
from tenserve_engine.ir.dtypes import INT32
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.gemm.tiling import Sweep, tap_table
from tenserve_engine.kernels.int8.job import (
    LINES_PER_WORD,
    OVERFLOW_SIZE,
    WIDTH,
    WORDS_PER_OVERFLOW,
    ProductJob,
    StagingJob,
)
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.strides import Layout

_TILE_ROWS = 6
# A block of more rows has more sums than the L1 cache holds, and one of fewer spends more on calls.
_MOST_ROWS, _FEWEST_ROWS = 96, 24
_MOST_TAPS_LOCATED = 2**16
_DEPTHWISE_PIXELS = 32
# In float32 multiply-adds: one of 8 bits takes about half the time, and rounding an output more.
_COST_PER_OUTPUT = 8


def _sums(rows: int) -> Region:
    """One more row holds the values that the sums start from."""
    return Region((rows + 1) * WIDTH, INT32)


@lru_cache(maxsize=JOBS_KEPT)
def product_job(threads: int, sweep: Sweep, words: int, groups: int, **fields: Any) -> ProductJob:
    rows, steps = sweep.pixels, sweep.taps * words
    panels = ceil_divide(sweep.out_channels // groups, WIDTH)
    cost = max(rows, 8) * sweep.out_channels * (2 * steps + _COST_PER_OUTPUT)
    wanted = ceil_divide(wanted_tasks(cost, threads), groups)
    most_rows = min(_MOST_ROWS, max(_FEWEST_ROWS, rows * panels // wanted))
    block_rows = rows if rows <= most_rows + _TILE_ROWS else even_share(rows, most_rows, _TILE_ROWS)
    block_rows = max(1, min(block_rows, _MOST_TAPS_LOCATED // sweep.taps))
    blocks = ceil_divide(rows, block_rows)
    task_blocks, task_panels = _cut(blocks, panels, wanted)
    most_overflows = block_rows * steps // WORDS_PER_OVERFLOW
    return ProductJob(
        tasks=ceil_divide(blocks, task_blocks) * groups * ceil_divide(panels, task_panels),
        cost=cost,
        taps=sweep.taps,
        words=words,
        groups=groups,
        block_rows=block_rows,
        task_blocks=task_blocks,
        task_panels=task_panels,
        table=tap_table(block_rows * sweep.taps),
        padding=Region(words, INT32),
        sums=_sums(block_rows),
        row_sums=_sums(block_rows),
        # The count may pass its limit by one vector of words.
        overflows=Region((1 + most_overflows + LANES) * OVERFLOW_SIZE, INT32),
        **sweep.job_fields(),
        **fields,
    )


@lru_cache(maxsize=JOBS_KEPT)
def depthwise_job(threads: int, sweep: Sweep, taps: int, **fields: Any) -> ProductJob:
    (height, width), images = sweep.out, sweep.source[0][0]
    block_width = even_share(width, _DEPTHWISE_PIXELS)
    block_lines = even_share(height, _DEPTHWISE_PIXELS // width) if block_width == width else 1
    blocks = images * ceil_divide(height, block_lines) * ceil_divide(width, block_width)
    panels = ceil_divide(sweep.out_channels, WIDTH)
    cost = sweep.pixels * sweep.out_channels * (4 * taps + 2 * _COST_PER_OUTPUT)
    task_blocks, task_panels = _cut(blocks, panels, wanted_tasks(cost, threads))
    span = (block_width - 1) * sweep.strides[1] + (sweep.kernel[1] - 1) * sweep.dilations[1] + 1
    line_groups = ceil_divide(sweep.kernel[0], LINES_PER_WORD)
    return ProductJob(
        tasks=ceil_divide(blocks, task_blocks) * ceil_divide(panels, task_panels),
        cost=cost,
        taps=taps,
        words=1,
        block_rows=block_lines * block_width,
        block_width=block_width,
        task_blocks=task_blocks,
        task_panels=task_panels,
        table=tap_table(block_lines * block_width * taps),
        padding=Region(WIDTH // 4, INT32),
        sums=_sums(block_lines * block_width),
        interleaved=Region(block_lines * line_groups * span * WIDTH, INT32),
        **sweep.job_fields(),
        **fields,
    )


def _cut(blocks: int, panels: int, wanted: int) -> tuple[int, int]:
    """The blocks and the panels of each task. Rows are cut first: a task then writes whole rows."""
    ranges = min(panels, ceil_divide(wanted, blocks))
    return ceil_divide(blocks, wanted), ceil_divide(panels, ranges)


@lru_cache(maxsize=JOBS_KEPT)
def staging_job(
    threads: int, source: Layout, groups: int, margins: Ints, sign_flip: int
) -> StagingJob:
    (images, height, width, channels), strides = source
    lines, cost = images * height, 4 * images * height * width * channels
    task_lines = ceil_divide(lines, wanted_tasks(cost, threads))
    return StagingJob(
        tasks=ceil_divide(lines, task_lines),
        cost=cost,
        lines=lines,
        task_lines=task_lines,
        height=height,
        width=width,
        image_stride=strides[0],
        line_stride=strides[1],
        pixel_stride=strides[2],
        channel_stride=strides[3],
        groups=groups,
        depth=channels // groups,
        left=margins[0],
        right=margins[1],
        sign_flip=sign_flip,
    )
