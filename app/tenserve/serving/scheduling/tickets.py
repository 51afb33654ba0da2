"""A request, and its place in a queue."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenserve_engine import Batching, RunResult

_MAX_COMPARED_BYTES = 2**18


@dataclass(slots=True)
class Call:
    """What a caller wants of a model."""

    inputs: dict[str, Any]
    outputs: frozenset[str]
    priority: int = 5
    """Lower is sooner."""
    deadline: float | None = None
    """On the clock of `time.monotonic`."""
    inspects: bool = False
    """It asks for values other than the model's outputs, or for one of the two reports."""
    is_large: bool = False
    """It may be slow whatever its shapes, which show no length of text or of a sequence."""
    profile: bool = False
    trace_nan: bool = False


@dataclass(slots=True, eq=False)
class Ticket:
    call: Call
    future: asyncio.Future[None]
    """Done once `parts` holds every row, or with the reason why it never will."""
    arrived: float
    place: tuple[int, int]
    """Its priority and its turn: the queue's order."""

    rows: int = 1
    divisible: bool = False
    """Whether it may share a run with others, and be spread over several."""
    form: Hashable = None
    """Its inputs' types and shapes, less the batch axis."""
    shared: Hashable = None
    """The values of its inputs that have no batch axis."""
    needs_thread: bool = False
    """It may not be tried on the event loop."""

    rows_taken: int = 0
    parts: dict[int, RunResult] = field(default_factory=dict)
    """The results so far, by first row."""
    rows_done: int = 0
    output_bytes: int = 0
    started: float = 0.0
    computed: float = 0.0
    """The seconds of the runs that it was in."""

    @property
    def kind(self) -> Hashable:
        """That of a batch of such requests."""
        return self.form, self.call.outputs

    def classify(self, batching: Batching | None) -> None:
        """Work out which runs it may share; `batching` is None for a model that never merges."""
        inputs = self.call.inputs
        self.needs_thread = self.call.inspects or self.call.is_large
        if batching is not None and not self.call.inspects and self._divide(batching):
            return
        self.form = tuple([(name, getattr(value, "shape", None)) for name, value in inputs.items()])

    def _divide(self, batching: Batching) -> bool:
        form, shared, sizes, elements = [], [], set(), 0
        for name, axis in batching.input_axes.items():
            value = self.call.inputs.get(name)
            if not isinstance(value, np.ndarray) or (axis is not None and axis >= value.ndim):
                return False
            shape = value.shape
            if axis is None:
                shared.append(_identity(value))
            else:
                sizes.add(shape[axis])
                elements += value.size
                shape = shape[:axis] + shape[axis + 1 :]
            form.append((value.dtype, shape))
        # Empty rows cost nothing to send, so there could be billions of pieces.
        if len(sizes) != 1 or not elements or not batching.admits(self.call.inputs):
            return False
        self.rows, self.divisible = sizes.pop(), True
        self.form, self.shared = tuple(form), tuple(shared)
        return True


def _identity(array: np.ndarray[Any, Any]) -> Hashable:
    """Equal only for equal values. Comparing large ones would cost more than merging gains."""
    if array.nbytes > _MAX_COMPARED_BYTES:
        return object()
    return tuple(array.flat) if array.dtype == object else array.tobytes()
