"""Elementwise traversal of strided arrays, and the copies that kernels make with it.

Layout lives in strides alone. A convolution returns channels-last memory as a view of the usual
shape, elementwise work keeps its input's order, and a kernel copies only what does not suit it.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from tenserve_engine.device.routine import FORMULA_BLOCK, FORMULA_SCRATCH, FormulaJob
from tenserve_engine.device.target import LANES
from tenserve_engine.device.workspace import Workspace
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.registry import Request

Layout: TypeAlias = tuple[Ints, Ints]
"""An array's shape, and its strides in bytes."""

PLANS_KEPT = 2048
_COST_PER_ELEMENT = 12
_TRANSPOSED_COLUMNS = 32


class Traversal(NamedTuple):
    job: FormulaJob
    table: Array


def steps_over(shape: Ints, layout: Layout) -> Ints:
    """The strides, in elements, of an array broadcast to `shape`."""
    own = (0 if size == 1 else stride // 4 for size, stride in zip(*layout, strict=True))
    return (0,) * (len(shape) - len(layout[0])) + tuple(own)


def memory_order(shape: Ints, layouts: Sequence[Layout]) -> Ints:
    """The axes from outermost to innermost, as in the first of the fullest arrays."""
    candidates = (steps_over(shape, layout) for layout in layouts)
    steps = max(candidates, key=lambda steps: sum(map(bool, steps)))
    moved = [axis for axis, step in enumerate(steps) if step]
    ordered = iter(sorted(moved, key=lambda axis: -abs(steps[axis])))
    return tuple(next(ordered) if step else axis for axis, step in enumerate(steps))


@lru_cache(maxsize=PLANS_KEPT)
def traversal(threads: int, out: Layout, *inputs: Layout) -> Traversal:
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
        scratch=FORMULA_SCRATCH,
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


class Copier:
    """Copies of float32 arrays into the layouts that kernels read."""

    def __init__(self, request: Request) -> None:
        self._code = request.code("kernels.elementwise.native.formula.evaluate")

    def copy(self, workspace: Workspace, source: Array, out: Array) -> None:
        if out.size:
            layouts = (out.shape, out.strides), (source.shape, source.strides)
            job, table = traversal(workspace.threads, *layouts)
            workspace.launch(self._code, job, None, table, out, source)

    def dense(self, workspace: Workspace, x: Array) -> Array:
        if x.flags.c_contiguous:
            return x
        out = workspace.empty(x.shape)
        self.copy(workspace, x, out)
        return out

    def with_adjacent_columns(self, workspace: Workspace, x: Array) -> Array:
        return x if x.strides[-1] == 4 or x.shape[-1] == 1 else self.dense(workspace, x)

    def rows(self, workspace: Workspace, x: Array) -> tuple[Array, int]:
        """`x` as equally spaced rows along its last axis, and that spacing."""
        if not x.flags.c_contiguous:
            stride = _row_stride((x.shape, x.strides))
            if stride is not None:
                return x, stride
            x = self.dense(workspace, x)
        return x, x.shape[-1]


@lru_cache(maxsize=PLANS_KEPT)
def _row_stride(layout: Layout) -> int | None:
    shape = layout[0]
    *outer, (columns, step) = zip(shape, steps_over(shape, layout), strict=True)
    outer = [(size, stride) for size, stride in outer if size > 1] or [(1, 0)]
    nested = all(a[1] == b[0] * b[1] for a, b in pairwise(outer))
    return outer[-1][1] if nested and (step == 1 or columns == 1) else None
