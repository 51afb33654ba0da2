"""The kernel for scaled dot-product attention."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.device.routine import AttentionJob
from tenserve_engine.device.target import PANEL, TILE_ROWS
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier, Layout, steps_over
from tenserve_engine.kernels.partition import CACHED_ELEMENTS, even_share, wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.registry import FUSED

# Each task packs its head's keys and values again, so it needs queries enough to repay that.
_LEAST_TASK_QUERIES = 48
_SOFTMAX_COST = 32


class Method(NamedTuple):
    """The attributes of the fused Attention."""

    scale: float
    causal: bool
    group: int
    zero_undefined: bool = False
    hiding: float = -math.inf


class Attender:
    def __init__(self, request: Request) -> None:
        self._code, self._copier = request.code("kernels.attention.native.attend"), Copier(request)

    def attend(
        self, method: Method, query: Array, keys: Array, values: Array, mask: Array | None = None
    ) -> Array | None:
        """None for shapes that the kernel does not take."""
        workspace = current.get()
        query = self._copier.with_adjacent_columns(workspace, query)
        operands = [query, keys, values]
        if mask is not None:
            if mask.shape[-1:] != keys.shape[-1:]:
                workspace.settle()
                mask = mask + np.zeros(keys.shape[-1], np.float32)
            operands.append(mask := self._copier.with_adjacent_columns(workspace, mask))
        plan = _plan(workspace.threads, method, *[(x.shape, x.strides) for x in operands])
        if plan is None:
            return None
        shape, job, strides = plan
        out = workspace.empty(shape)
        workspace.launch(self._code, job, strides, query, keys, values, mask, out)
        return out.transpose(0, 2, 1, 3) if len(shape) == 4 else out


@kernel("Attention", domain=FUSED)
def attention(request: Request) -> Kernel:
    attender, reference = Attender(request), request.reference
    method = Method(*(request[name] for name in Method._fields))

    def attend(*operands: Array) -> Array:
        out = attender.attend(method, *operands)
        return reference(*operands) if out is None else out

    return Kernel(attend, request.node.inputs)


def _with_heads(layout: Layout, rank: int) -> Layout:
    """An operand of a product of this rank, as [batch, head, row, column]."""
    shape, strides = (
        (filler,) * (rank - len(own)) + own for filler, own in zip((1, 0), layout, strict=True)
    )
    if rank == 3:
        return (shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:])
    return shape, strides


@lru_cache(maxsize=PLANS_KEPT)
def _plan(
    threads: int, method: Method, *operands: Layout
) -> tuple[Ints, AttentionJob, Array] | None:
    scale, causal, group, zero_undefined, hiding = method
    rank = len(operands[0][0])
    if rank not in (3, 4) or any(not 0 < len(shape) <= rank or 0 in shape for shape, _ in operands):
        return None
    layouts = [_with_heads(layout, rank) for layout in operands]
    batch, heads, queries, depth = layouts[0][0]
    keys, value_depth = layouts[2][0][2:]
    expected = [
        (batch, heads, queries, depth),
        (batch, heads // group, depth, keys),
        (batch, heads // group, keys, value_depth),
        (batch, heads, queries, keys),
    ]
    for index, ((shape, _), wanted) in enumerate(zip(layouts, expected, strict=False)):
        may_broadcast = 3 if index == 3 else 2 if group == 1 else 1
        fits = all(own in (1, size) for own, size in zip(shape, wanted, strict=True))
        if not fits or shape[may_broadcast:] != wanted[may_broadcast:]:
            return None
    if heads % group or (causal and keys < queries) or min(len(s) for s, _ in operands[:3]) < 2:
        return None
    strides = np.array([steps_over(layout[0], layout) for layout in layouts] + [(0,) * 4], np.int64)
    strides[1, 2:] = strides[1, :1:-1]

    cost = batch * heads * max(queries, 8) * keys * (depth + value_depth + _SOFTMAX_COST)
    parts = ceil_divide(wanted_tasks(cost, threads), batch * heads)
    task_queries = even_share(
        queries, max(_LEAST_TASK_QUERIES, ceil_divide(queries, parts)), TILE_ROWS
    )
    most = min(max(CACHED_ELEMENTS // keys, 4 * TILE_ROWS), 8 * TILE_ROWS)
    block_queries = even_share(task_queries, most, TILE_ROWS)
    padded_keys = round_up(keys, PANEL)
    packed = padded_keys * depth + keys * round_up(value_depth, PANEL)
    job = AttentionJob(
        tasks=batch * heads * ceil_divide(queries, task_queries),
        cost=cost,
        scratch=packed + block_queries * (padded_keys + 20),
        heads=heads,
        queries=queries,
        keys=keys,
        depth=depth,
        value_depth=value_depth,
        heads_per_key=group,
        task_queries=task_queries,
        block_queries=block_queries,
        scale=scale,
        hiding=hiding,
        zero_undefined=zero_undefined,
        causal_offset=keys - queries if causal else keys,
    )
    return (batch, queries, *[heads] * (rank - 3), value_depth), job, strides
