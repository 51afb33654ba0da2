"""The interface through which a kernel's planning half gets memory and starts compiled code."""

from typing import Protocol

from tenserve_engine.device.routine import Code, Job
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32


class Launcher(Protocol):
    """The first argument of every kernel: a run's workspace, or the recorder of a tape."""

    fallback_reason: str | None
    """Why a kernel last handed a call to numpy. The profiler reads and clears it."""

    @property
    def threads(self) -> int:
        """The number of threads to cut work for. Any number may then run it."""

    def empty(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        """A buffer from the arena. Queued launches may still use it, so only a launch may write."""

    def detached(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        """A buffer outside the arena, for an output that outlives its run."""

    def launch(self, code: Code, job: Job, /, **operands: Array | None) -> None:
        """Queue a routine. It sees only where each operand starts; strides go in the job."""

    def sync(self) -> None:
        """Run all queued launches. numpy may read or write their arrays only after this."""

    def replay(self, script: Array, bases: tuple[Array, ...], scratch_bytes: int) -> None:
        """Run a tape's launches now, on these arrays."""
