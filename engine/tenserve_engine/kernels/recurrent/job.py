"""The job and routines of LSTM and GRU."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32, INT32


@dataclass(frozen=True, kw_only=True)
class RecurrentJob(Job):
    """All time steps of a layer. A task is a range of rows in one direction."""

    steps: int
    batch: int
    hidden: int
    directions: int
    first_is_reversed: int
    task_rows: int
    table: Region
    """The address of each row's hidden state."""
    carried: Region
    """The hidden states' share of each gate, as [row, gate, unit]."""


LSTM, GRU = (
    Routine(
        f"kernels.recurrent.native.{name}",
        RecurrentJob,
        projected=FLOAT32,
        panels=FLOAT32,
        bias=FLOAT32,
        lengths=optional(INT32),
        hidden=FLOAT32,
        cell=FLOAT32,
        out=FLOAT32,
    )
    for name in ("lstm", "gru")
)
