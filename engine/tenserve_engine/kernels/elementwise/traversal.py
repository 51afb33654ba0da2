"""Cuts elementwise work over strided arrays into blocks that fit the L1 cache."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.device.target import LANES
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.elementwise.job import FORMULA_BLOCK, FormulaJob
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.strides import Layout, memory_order, steps_over

_COST_PER_ELEMENT = 12
_TRANSPOSED_COLUMNS = 32


class Traversal(NamedTuple):
    """A job for `EVALUATE`, with the table of sizes and strides that is its `layout` operand."""

    job: FormulaJob
    table: Array


@lru_cache(maxsize=JOBS_KEPT)
def traversal(
    threads: int, out: Layout, *inputs: Layout, keeps_subnormals: bool = False
) -> Traversal:
    """How to visit a non-empty `out` in memory order, with inputs that broadcast to it."""
    shape = out[0]
    steps = [steps_over(shape, layout) for layout in (out, *inputs)]
    axes: list[tuple[int, Ints]] = []
    for axis in memory_order(shape, [out]):
        size, along = shape[axis], tuple(operand[axis] for operand in steps)
        if axes and axes[-1][1] == tuple(size * step for step in along):
            axes[-1] = axes[-1][0] * size, along
        elif size > 1:
            axes.append((size, along))
    if not axes or axes[-1][1][0] != 1:
        axes.append((1, (1,) * len(steps)))
    columns, across = axes.pop()
    strided = [operand for operand, step in enumerate(across) if step not in (0, 1)]
    adjacent = [i for i, (_, along) in enumerate(axes) if strided and along[strided[0]] == 1]
    rows, down = axes.pop(adjacent[0] if adjacent else -1) if axes else (1, across)

    width = min(columns, _TRANSPOSED_COLUMNS if adjacent else FORMULA_BLOCK)
    height = min(rows, FORMULA_BLOCK // width)
    blocks = math.prod(size for size, _ in axes) * ceil_divide(rows, height)
    blocks *= ceil_divide(columns, width)
    wanted = wanted_tasks(cost := math.prod(shape) * _COST_PER_ELEMENT, threads)
    task_blocks = even_share(blocks, ceil_divide(blocks, wanted))
    job = FormulaJob(
        tasks=ceil_divide(blocks, task_blocks),
        cost=cost,
        keeps_subnormals=keeps_subnormals,
        outer_rank=len(axes),
        rows=rows,
        columns=columns,
        inputs=len(inputs),
        block_rows=height,
        block_columns=width,
        blocks=blocks,
        task_blocks=task_blocks,
        joins_rows=down[0] == columns < 2 * LANES,
    )
    strides = zip(*(along for _, along in axes), down, across, strict=True)
    table = [size for size, _ in axes] + [step for operand in strides for step in operand]
    return Traversal(job, np.array(table, np.int64))
