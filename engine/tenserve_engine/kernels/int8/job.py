"""The job and routines that quantize float32 to 8 bits."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Routine
from tenserve_engine.ir.dtypes import FLOAT32, UINT8


@dataclass(frozen=True, kw_only=True)
class FlatJob(Job):
    """One run of adjacent elements, cut into equal parts."""

    size: int
    task_size: int


EXTREMES = Routine("kernels.int8.native.extremes", FlatJob, x=FLOAT32, out=FLOAT32)
TO_UINT8 = Routine(
    "kernels.int8.native.to_uint8",
    FlatJob,
    x=FLOAT32,
    parts=FLOAT32,
    out=UINT8,
    scale=FLOAT32,
    zero_point=UINT8,
)
