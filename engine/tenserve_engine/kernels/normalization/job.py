"""The job and routines of softmax, LayerNorm and RMSNorm."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Routine
from tenserve_engine.ir.dtypes import FLOAT32


@dataclass(frozen=True, kw_only=True)
class RowsJob(Job):
    """Rows of adjacent elements, each handled on its own."""

    rows: int
    columns: int
    row_stride: int
    task_rows: int
    epsilon: float = 0.0
    centered: int = 0
    """Whether the mean is subtracted, as in LayerNorm, or not, as in RMSNorm."""


SOFTMAX = Routine("kernels.normalization.native.softmax", RowsJob, x=FLOAT32, out=FLOAT32)
NORMALIZE = Routine(
    "kernels.normalization.native.normalize",
    RowsJob,
    x=FLOAT32,
    scale=FLOAT32,
    bias=FLOAT32,
    out=FLOAT32,
)
