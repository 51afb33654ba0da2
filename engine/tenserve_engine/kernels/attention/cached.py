"""The kernel for attention over the paged cache."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Region
from tenserve_engine.device.target import CACHE_LINE, LANES, TILE_ROWS
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.attention.cached_job import (
    ATTEND_CACHED,
    CHUNK_KEYS,
    MERGE_CHUNKS,
    STORE,
    SUMMARY_HEADER,
    CachedAttentionJob,
    StoreJob,
)
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS
from tenserve_engine.ops.registry import FUSED

_MOST_TASK_ROWS = 8 * TILE_ROWS
_TASKS_PER_THREAD = 4
# A job cannot know the context, so its cost assumes this one.
_USUAL_KEYS = 1024


class _Settings(NamedTuple):
    """The operator's attributes, but for its place in a page."""

    scale: float
    window: int
    softcap: float


@kernel("CachedAttention", domain=FUSED, float32=(0, 1, 2, 6, 7))
def cached(site: KernelSite) -> Kernel:
    store, attend, merge = map(site.link, (STORE, ATTEND_CACHED, MERGE_CHUNKS))
    copier, settings = Copier(site), _Settings(*(site[name] for name in _Settings._fields))
    offset = site["offset"]

    def attention(launcher: Launcher, *operands: Array) -> Array:
        query, key, value = (copier.with_adjacent_columns(launcher, x) for x in operands[:3])
        positions, slots, page_table, pool, *rest = operands[3:]
        sinks = copier.dense(launcher, rest[0]) if rest else None
        sizes = page_table.shape[1], pool.shape[1]
        layouts = map(layout_of, (query, key, value))
        storing, attending, merging = _jobs(launcher.threads, settings, *layouts, *sizes)
        cache = {"positions": positions, "slots": slots, "page_table": page_table}
        cache["pool"] = pool[:, offset:]
        launcher.launch(store, storing, **cache, keys=key, values=value)
        _, heads, tokens, _ = query.shape
        out = launcher.empty((1, tokens, heads, value.shape[3]))
        if attending.parts == 1:
            launcher.launch(attend, attending, **cache, queries=query, sinks=sinks, out=out)
        else:
            chunks = launcher.empty((tokens, attending.chunks, heads, attending.summary_stride))
            launcher.launch(attend, attending, **cache, queries=query, out=chunks)
            launcher.launch(
                merge, merging, positions=positions, chunks=chunks, sinks=sinks, out=out
            )
        return out.swapaxes(1, 2)

    return Kernel(attention, site.node.inputs)


@lru_cache(maxsize=JOBS_KEPT)
def _jobs(
    threads: int,
    settings: _Settings,
    query: Layout,
    key: Layout,
    value: Layout,
    most_pages: int,
    page_floats: int,
) -> tuple[StoreJob, CachedAttentionJob, CachedAttentionJob]:
    (_, heads, tokens, depth), (_, key_heads, _, value_depth) = query[0], value[0]
    group, wanted = heads // key_heads, _TASKS_PER_THREAD * threads
    pages = {
        "tokens": tokens,
        "key_heads": key_heads,
        "depth": depth,
        "value_depth": value_depth,
        "table_stride": most_pages,
        "page_stride": page_floats,
        "value_offset": key_heads * depth * PAGE_TOKENS,
    }
    storing = StoreJob(
        tasks=key_heads * ceil_divide(tokens, PAGE_TOKENS),
        cost=tokens * key_heads * (depth + value_depth),
        task_tokens=PAGE_TOKENS,
        key_head_stride=_steps(key)[1],
        key_token_stride=_steps(key)[2],
        value_head_stride=_steps(value)[1],
        value_token_stride=_steps(value)[2],
        **pages,
    )
    task_tokens = max(min(tokens * key_heads // wanted, _MOST_TASK_ROWS // group), 1)
    tasks, rows = key_heads * ceil_divide(tokens, task_tokens), task_tokens * group
    # A lone token has few heads to share out, so its chunks are shared out too.
    is_split = threads > 1 and task_tokens == 1 and tasks < 2 * threads
    parts = ceil_divide(wanted, tasks) if is_split else 1
    score_stride = CHUNK_KEYS + CACHE_LINE
    summary_stride = SUMMARY_HEADER + round_up(value_depth, LANES)
    attending = CachedAttentionJob(
        tasks=tasks * parts,
        cost=tokens * heads * _USUAL_KEYS * (depth + value_depth),
        task_tokens=task_tokens,
        group=group,
        query_head_stride=_steps(query)[1],
        query_token_stride=_steps(query)[2],
        scale=settings.scale,
        softcap=settings.softcap,
        window=settings.window,
        parts=parts,
        chunks=ceil_divide(most_pages * PAGE_TOKENS, CHUNK_KEYS),
        score_stride=score_stride,
        summary_stride=summary_stride,
        scores=Region(rows * score_stride),
        query_rows=Region(rows, POINTER),
        score_rows=Region(rows, POINTER),
        chunk_summaries=Region(rows * summary_stride),
        summaries=Region(rows * summary_stride),
        **pages,
    )
    return storing, attending, replace(attending, tasks=1, cost=heads * value_depth)


def _steps(layout: Layout) -> Ints:
    return tuple(stride // 4 for stride in layout[1])
