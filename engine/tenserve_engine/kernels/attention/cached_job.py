"""The jobs and routines of attention over the paged cache.

Positions and page tables are operands, so a job depends only on the number of tokens.
"""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir import DType
from tenserve_engine.ir.dtypes import FLOAT32, INT64
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS

CHUNK_KEYS = 4 * PAGE_TOKENS
"""Keys are taken in chunks that start at multiples of this, whoever asks and whatever the cut."""
SUMMARY_HEADER = 16
"""A summary of attention to some keys has this many elements before its weighted sum of values.
The first is the largest score, and the second the total weight, which is 0 for no keys."""


@dataclass(frozen=True, kw_only=True)
class PagesJob(Job):
    """One layer of the pool, which starts at its keys. A task is some tokens of one key head."""

    tokens: int
    task_tokens: int
    key_heads: int
    depth: int
    value_depth: int
    table_stride: int
    page_stride: int
    value_offset: int


@dataclass(frozen=True, kw_only=True)
class StoreJob(PagesJob):
    """The writing of new keys and values into their pages."""

    key_head_stride: int
    key_token_stride: int
    value_head_stride: int
    value_token_stride: int


@dataclass(frozen=True, kw_only=True)
class CachedAttentionJob(PagesJob):
    """Attention of each token to its own sequence's pages."""

    group: int
    """The query heads that share a key head."""
    query_head_stride: int
    query_token_stride: int
    scale: float
    softcap: float
    window: int
    parts: int
    """Above 1, so many tasks share each token's chunks, and `MERGE_CHUNKS` must follow."""
    chunks: int
    """The most that a sequence can have."""
    score_stride: int
    summary_stride: int
    scores: Region
    query_rows: Region
    score_rows: Region
    chunk_summaries: Region
    summaries: Region


_CACHE: dict[str, DType] = {
    "positions": INT64,
    "slots": INT64,
    "page_table": INT64,
    "pool": FLOAT32,
}

STORE = Routine(
    "kernels.attention.cached_native.store", StoreJob, **_CACHE, keys=FLOAT32, values=FLOAT32
)
ATTEND_CACHED = Routine(
    "kernels.attention.cached_native.attend",
    CachedAttentionJob,
    **_CACHE,
    queries=FLOAT32,
    sinks=optional(FLOAT32),
    out=FLOAT32,
)
MERGE_CHUNKS = Routine(
    "kernels.attention.cached_native.merge_chunks",
    CachedAttentionJob,
    positions=INT64,
    chunks=FLOAT32,
    sinks=optional(FLOAT32),
    out=FLOAT32,
)
