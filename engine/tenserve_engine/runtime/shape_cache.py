"""What is worked out once for each set of input shapes, and kept for a bounded number of them."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenserve_engine.errors import MemoryLimitExceeded
from tenserve_engine.runtime.executor import Run
from tenserve_engine.runtime.footprint import Footprint
from tenserve_engine.runtime.program import Program
from tenserve_engine.storage.residency import owned_bytes

_MOST_PLANS = 128
_MOST_BYTES = 32 * 2**20


class _Plan(NamedTuple):
    results: dict[int, Any]
    """What the prologue leaves in the frame, by slot."""
    size: int
    peak: int | None


class Plans:
    def __init__(self, program: Program, footprint: Footprint) -> None:
        self.program, self._footprint = program, footprint
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._size = 0
        self._lock = threading.Lock()

    def frame_for(self, inputs: Sequence[Any], run: Run, limit: int | None) -> list[Any]:
        """A frame that is ready for the program's steps."""
        frame = self.program.frame_for(inputs)
        if limit is None and not self.program.prologue:
            return frame
        key = tuple([getattr(value, "shape", None) for value in inputs])
        plan = self._plans.get(key)
        if plan is None or (limit is not None and (plan.peak is None or plan.peak > limit)):
            peak = None if limit is None else self._checked_peak(inputs, limit)
            self._keep(key, self._new_plan(frame, run, peak))
        else:
            for slot, result in plan.results.items():
                frame[slot] = result
        return frame

    def estimate(self, inputs: Sequence[Any]) -> tuple[int, int]:
        """The peak bytes and the outputs' bytes, as far as the inputs' shapes show them."""
        return self._footprint.peak(inputs)[0], self._footprint.output_bytes(inputs)

    def _checked_peak(self, inputs: Sequence[Any], limit: int) -> int:
        peak, node = self._footprint.peak(inputs)
        if peak > limit:
            raise MemoryLimitExceeded(
                f"{node}: inputs of these shapes need {peak:,} bytes, "
                f"and the memory limit of a run is {limit:,}"
            )
        return peak

    def _new_plan(self, frame: list[Any], run: Run, peak: int | None) -> _Plan:
        run.execute(self.program.prologue, frame)
        slots = (slot for step in self.program.prologue for slot in step.targets)
        results = {slot: frame[slot] for slot in slots if frame[slot] is not None}
        for result in results.values():
            result.setflags(write=False)
        return _Plan(results, sum(map(owned_bytes, results.values())), peak)

    def _keep(self, key: tuple[Any, ...], plan: _Plan) -> None:
        if plan.size > _MOST_BYTES:
            return
        with self._lock:
            if replaced := self._plans.get(key):
                self._size -= replaced.size
            self._plans[key] = plan
            self._size += plan.size
            while len(self._plans) > _MOST_PLANS or self._size > _MOST_BYTES:
                self._size -= self._plans.pop(next(iter(self._plans))).size
