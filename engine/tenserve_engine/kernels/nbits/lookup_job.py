"""The job and routine of a look-up in a block-quantized table."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32, INT64, UINT8


@dataclass(frozen=True, kw_only=True)
class LookupJob(Job):
    """`rows` rows of a table of `height` by `width` numbers. A task is a range of those rows."""

    rows: int
    task_rows: int
    height: int
    width: int
    bits: int
    block_size: int
    blocks: int


LOOK_UP = Routine(
    "kernels.nbits.native.lookup.look_up",
    LookupJob,
    indices=INT64,
    codes=UINT8,
    scales=FLOAT32,
    zero_points=optional(UINT8),
    out=FLOAT32,
)
