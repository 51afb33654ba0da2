"""The job and routine of scaled dot-product attention."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32, INT64


@dataclass(frozen=True, kw_only=True)
class AttentionJob(Job):
    """Attention for a batch. A task is a range of the queries of one head."""

    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    heads_per_key: int
    task_queries: int
    block_queries: int
    scale: float
    zero_undefined: int
    """Whether a query that sees no key gives zeros rather than NaN."""
    mask_threshold: float
    """A mask value below this replaces the attention score, even a NaN one."""
    causal_offset: int
    """Query i sees the keys up to `i + causal_offset`."""
    score_stride: int
    packed_keys: Region
    packed_values: Region
    scores: Region
    """A row of `score_stride` elements for each query of a block."""
    table: Region
    totals: Region
    """The sum of each row's softmax weights."""


ATTEND = Routine(
    "kernels.attention.native.attend",
    AttentionJob,
    strides=INT64,
    queries=FLOAT32,
    keys=FLOAT32,
    values=FLOAT32,
    mask=optional(FLOAT32),
    out=FLOAT32,
)
