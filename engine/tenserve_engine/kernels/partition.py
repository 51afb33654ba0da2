"""Cuts work into tasks. No cut changes the order of a sum, so answers do not depend on it."""

from tenserve_engine.device.target import PANEL, TILE_ROWS
from tenserve_engine.ir.sizes import ceil_divide, round_up

CACHED_ELEMENTS = 2**16
"""The part of a core's L2 cache that one operand's block may take."""
DEPTH_BLOCK = 6144 // PANEL
"""A panel of this depth takes most of the L1 cache."""
_TASKS_PER_THREAD = 8
_LEAST_TASK_COST = 150_000
_MOST_ROWS = 192


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts that are about `most` or less."""
    return round_up(ceil_divide(total, ceil_divide(total, max(most, multiple))), multiple)


def wanted_tasks(cost: int, threads: int) -> int:
    """Several a thread even out unequal cores. `cost` counts multiply-adds, or their like."""
    return 1 if threads == 1 else max(1, min(threads * _TASKS_PER_THREAD, cost // _LEAST_TASK_COST))


def cut_product(rows: int, columns: int, cached_depth: int, wanted: int) -> tuple[int, int]:
    """The rows and the panels of each task of one product."""
    panels = ceil_divide(columns, PANEL)
    task_rows = even_share(rows, min(_MOST_ROWS, CACHED_ELEMENTS // cached_depth), TILE_ROWS)
    # Cut whichever operand is larger, so that each thread reads only its own part of it.
    if rows > columns or wanted > panels:
        blocks = wanted if rows > columns else ceil_divide(wanted, panels)
        task_rows = min(task_rows, round_up(ceil_divide(rows, blocks), 4 * TILE_ROWS))
    ranges = min(panels, ceil_divide(wanted, ceil_divide(rows, task_rows)))
    most_panels = CACHED_ELEMENTS // 2 // (min(task_rows, rows) * PANEL)
    return task_rows, even_share(panels, min(ceil_divide(panels, ranges), most_panels))
