"""The kernel for scaled dot-product attention."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Region
from tenserve_engine.device.target import PANEL, TILE_ROWS
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.attention.job import (
    ATTEND,
    LEAST_TASK_QUERIES,
    MOST_BLOCK_QUERIES,
    SCORE_PADDING,
    AttentionJob,
)
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of, steps_over
from tenserve_engine.ops.registry import FUSED

_SOFTMAX_COST = 32
# A packed job does not know its sequences' lengths, and reckons its cost with this one.
_USUAL_LENGTH = 128


class AttentionOptions(NamedTuple):
    """The attributes of the fused Attention."""

    scale: float
    causal: bool
    group: int
    zero_undefined: bool = False
    hiding: float = -math.inf
    by_pair: bool = False
    """In a packed pass, the mask has a term for each query and key of a sequence."""


class AttentionKernel:
    """Launches attention. `keys` are already transposed, as for the fused operator."""

    def __init__(self, site: KernelSite) -> None:
        self._code, self._copier = site.link(ATTEND), Copier(site)

    def attend(
        self,
        launcher: Launcher,
        options: AttentionOptions,
        query: Array,
        keys: Array,
        values: Array,
        mask: Array | None = None,
        sequences: Array | None = None,
    ) -> Array | None:
        """The result, or None for shapes that the kernel does not take.

        With `sequences`, the operands are those of `PackedAttention`.
        """
        query = self._copier.with_adjacent_columns(launcher, query)
        operands = [query, keys, values]
        if mask is not None:
            if sequences is None and mask.shape[-1:] != keys.shape[-1:]:
                launcher.sync()
                mask = mask + np.zeros(keys.shape[-1], np.float32)
            operands.append(mask := self._copier.with_adjacent_columns(launcher, mask))
        tokens = None if sequences is None else len(sequences)
        plan = _plan(launcher.threads, options, tokens, *map(layout_of, operands))
        if plan is None:
            return None
        shape, job, strides = plan
        out = launcher.empty(shape)
        launcher.launch(
            self._code,
            job,
            strides=strides,
            sequences=sequences,
            queries=query,
            keys=keys,
            values=values,
            mask=mask,
            out=out,
        )
        return out.transpose(0, 2, 1, 3) if len(shape) == 4 else out


@kernel("Attention", domain=FUSED)
def fused(site: KernelSite) -> Kernel:
    attention, fallback = AttentionKernel(site), site.fallback
    options = AttentionOptions(**site.attributes)

    def attend(launcher: Launcher, *operands: Array) -> Array:
        out = attention.attend(launcher, options, *operands)
        if out is None:
            return fallback(launcher, "the operands are empty or broadcast unusually", *operands)
        return out

    return Kernel(attend, site.node.inputs)


@kernel("PackedAttention", domain=FUSED, float32=(0, 1, 2, 4))
def packed(site: KernelSite) -> Kernel:
    """`sequences` is trusted, as only the engine makes it."""
    attention, fallback = AttentionKernel(site), site.fallback
    options = AttentionOptions(**site.attributes)

    def attend(launcher: Launcher, *operands: Array) -> Array:
        query, keys, values, sequences = operands[:4]
        mask = operands[4] if len(operands) > 4 else None
        out = attention.attend(launcher, options, query, keys, values, mask, sequences)
        if out is None:
            return fallback(launcher, "the operands are empty or broadcast unusually", *operands)
        return out

    return Kernel(attend, site.node.inputs)


def _with_heads(layout: Layout, rank: int) -> Layout:
    """An operand of a product of this rank, as [batch, head, row, column]."""
    shape, strides = (
        (filler,) * (rank - len(own)) + own for filler, own in zip((1, 0), layout, strict=True)
    )
    if rank == 3:
        return (shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:])
    return shape, strides


@lru_cache(maxsize=JOBS_KEPT)
def _plan(
    threads: int, options: AttentionOptions, packed_tokens: int | None, *operands: Layout
) -> tuple[Ints, AttentionJob, Array] | None:
    scale, causal, group, zero_undefined, hiding, by_pair = options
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
    if packed_tokens is not None:
        if (batch, queries, keys) != (1, packed_tokens, packed_tokens):
            return None
        expected[3] = 1, heads, 1, layouts[-1][0][3] if by_pair else keys
    for index, ((shape, _), wanted) in enumerate(zip(layouts, expected, strict=False)):
        may_broadcast = 3 if index == 3 else 2 if group == 1 else 1
        fits = all(own in (1, size) for own, size in zip(shape, wanted, strict=True))
        if not fits or shape[may_broadcast:] != wanted[may_broadcast:]:
            return None
    if heads % group or (causal and keys < queries) or min(len(s) for s, _ in operands[:3]) < 2:
        return None
    strides = np.array([steps_over(layout[0], layout) for layout in layouts] + [(0,) * 4], np.int64)
    strides[1, 2:] = strides[1, :1:-1]

    seen = keys if packed_tokens is None else min(keys, _USUAL_LENGTH)
    cost = batch * heads * max(queries, 8) * seen * (depth + value_depth + _SOFTMAX_COST)
    parts = ceil_divide(wanted_tasks(cost, threads), batch * heads)
    task_queries = even_share(
        queries, max(LEAST_TASK_QUERIES, ceil_divide(queries, parts)), TILE_ROWS
    )
    block_queries, padded_keys = min(queries, MOST_BLOCK_QUERIES), round_up(keys, PANEL)
    job = AttentionJob(
        tasks=batch * heads * ceil_divide(queries, task_queries),
        cost=cost,
        heads=heads,
        queries=queries,
        keys=keys,
        depth=depth,
        value_depth=value_depth,
        heads_per_key=group,
        task_queries=task_queries,
        scale=scale,
        mask_threshold=hiding,
        zero_undefined=zero_undefined,
        causal_offset=keys - queries if causal else keys,
        mask_by_pair=by_pair,
        packed_keys=Region(padded_keys * depth),
        packed_values=Region(keys * round_up(value_depth, PANEL)),
        scores=Region(block_queries * (padded_keys | SCORE_PADDING)),
        table=Region(block_queries, POINTER),
        totals=Region(block_queries),
    )
    return (batch, queries, *[heads] * (rank - 3), value_depth), job, strides
