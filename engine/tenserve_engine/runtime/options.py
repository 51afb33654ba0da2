"""What a caller may ask of one run, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tenserve_engine.device.share import ThreadShare


@dataclass(frozen=True, kw_only=True, slots=True)
class RunOptions:
    """The limits of one run, and the reports that it should make."""

    threads: int | None = None
    """At most this many threads; by default, all that the model was loaded with."""
    share: ThreadShare | None = None
    """A further limit on threads, which another thread may change during the run."""
    cancelled: Callable[[], bool] | None = None
    """Asked between nodes, kernels and loop iterations, for example `threading.Event().is_set`."""
    timeout: float | None = None
    """Seconds after which the run is cancelled."""
    memory_limit: int | None = None
    """Bytes that the run's intermediate values and outputs may hold at once."""
    profile: bool = False
    """Fill `RunResult.profile`."""
    trace_nan: bool = False
    """Fill `RunResult.first_nan`. The run is unfused, so that the node is one of the file's."""


@dataclass(frozen=True, slots=True)
class NodeTime:
    """The time of one step of a run: a node of the file, or several that were fused."""

    name: str
    op_type: str
    seconds: float
    node_ids: tuple[int, ...]
    kernel: str | None = None
    """The compiled kernel that ran, if one did."""
    no_kernel_reason: str | None = None
    """Why none did."""


@dataclass(frozen=True, slots=True)
class NanOrigin:
    """The first node whose output held NaN or infinity."""

    name: str
    op_type: str
    node_id: int
    output: str
    kind: str
    """`nan` or `infinity`."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """What a run will need, as far as the shapes of its inputs show it."""

    peak_bytes: int
    """The most that its intermediate values and outputs hold at once."""
    output_bytes: int
    """The total of its outputs. One whose size depends on data counts as 0."""
    threads: int
    """How many threads it can keep busy."""


class RunResult(dict[str, Any]):
    """Values by name, with the reports that `RunOptions` asked for."""

    profile: tuple[NodeTime, ...] | None = None
    first_nan: NanOrigin | None = None
