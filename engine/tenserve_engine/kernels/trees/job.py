"""The job and routine of tree ensembles."""

from dataclasses import dataclass

import numpy as np

from tenserve_engine.device.routine import Job, Region, Routine
from tenserve_engine.ir.dtypes import FLOAT32, INT32

TREES_AT_ONCE = 8
"""A row goes down this many trees side by side, so that their loads overlap."""
FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, kw_only=True)
class ForestJob(Job):
    """Rows sent down every tree. A task is a range of rows."""

    rows: int
    row_stride: int
    feature_stride: int
    columns: int
    """The signed features that some branch compares."""
    trees: int
    first_leaf: int
    targets: int
    divisor: int
    """What the sum of the votes is divided by: the number of trees for a mean, or else 1."""
    task_rows: int
    totals: Region
    """The sums of the votes of a task's rows, as [row, target]."""
    compared: Region
    """The signed features of a task's rows, as [row, column]."""
    reached: Region
    """The leaves that one row has reached."""
    keeps_subnormals: int = True
    """A strict comparison with 0 has the least subnormal for its threshold."""


VOTE = Routine(
    "kernels.trees.native.vote",
    ForestJob,
    x=FLOAT32,
    features=INT32,
    signs=FLOAT32,
    nodes=INT32,
    roots=INT32,
    first_votes=INT32,
    targets=INT32,
    weights=FLOAT64,
    base=FLOAT64,
    scores=FLOAT32,
)
