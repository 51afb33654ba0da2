"""The job and routine of resizing along one axis."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Routine
from tenserve_engine.ir.dtypes import FLOAT32, INT64


@dataclass(frozen=True, kw_only=True)
class ResampleJob(Job):
    """The middle axis of a dense [outer, old, inner] array, resized to `new`."""

    outer: int
    old: int
    new: int
    inner: int
    taps: int
    task_rows: int


RESAMPLE = Routine(
    "kernels.resize.native.along_axis",
    ResampleJob,
    x=FLOAT32,
    pixels=INT64,
    weights=FLOAT32,
    out=FLOAT32,
)
