"""The job and routine of scaled dot-product attention."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.device.target import CACHE_LINE, TILE_ROWS
from tenserve_engine.ir.dtypes import FLOAT32, INT64

LEAST_TASK_QUERIES = 48
"""Each task packs its head's keys and values again, so it needs queries enough to repay that."""
MOST_BLOCK_QUERIES = 8 * TILE_ROWS
"""The most queries whose scores are held at once."""
SCORE_PADDING = CACHE_LINE
"""An odd number of cache lines keeps rows of scores out of each other's cache sets."""


@dataclass(frozen=True, kw_only=True)
class AttentionJob(Job):
    """Attention for a batch. A task is a range of the queries of one head.

    In a packed pass the batch has one item, whose tokens the `sequences` operand divides. The job
    is then the same for any lengths with one sum.
    """

    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    heads_per_key: int
    task_queries: int
    scale: float
    zero_undefined: int
    """Whether a query that sees no key gives zeros rather than NaN."""
    mask_threshold: float
    """A mask value below this replaces the attention score, even a NaN one."""
    causal_offset: int
    """Query i sees the keys up to `i + causal_offset`."""
    mask_by_pair: int
    """Whether a packed mask has a term for each query and key of a sequence, or for each key."""
    packed_keys: Region
    packed_values: Region
    scores: Region
    """A row for each query of a block."""
    table: Region
    totals: Region
    """The sum of each row's softmax weights."""


ATTEND = Routine(
    "kernels.attention.native.attend",
    AttentionJob,
    strides=INT64,
    sequences=optional(INT64),
    queries=FLOAT32,
    keys=FLOAT32,
    values=FLOAT32,
    mask=optional(FLOAT32),
    out=FLOAT32,
)
