"""The job and routine of rotary position embeddings."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Routine
from tenserve_engine.ir.dtypes import FLOAT32, INT64


@dataclass(frozen=True, kw_only=True)
class RotaryJob(Job):
    """The rotation of [batch, head, token, depth]. A task is all heads of a range of tokens."""

    batch: int
    heads: int
    tokens: int
    depth: int
    pairs: int
    """The pairs of each head that are rotated. The rest of it is copied."""
    interleaved: int
    """Whether a pair's members are neighbours, rather than one in each half."""
    task_tokens: int


ROTATE = Routine(
    "kernels.attention.rotary_native.rotate",
    RotaryJob,
    strides=INT64,
    x=FLOAT32,
    cos=FLOAT32,
    sin=FLOAT32,
    out=FLOAT32,
)
