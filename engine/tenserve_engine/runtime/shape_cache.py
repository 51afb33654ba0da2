"""What is worked out once for each set of input shapes, and kept for a bounded number of them."""

import threading
from dataclasses import dataclass
from typing import Any

from tenserve_engine.ir.sizes import Ints
from tenserve_engine.runtime.footprint import Needs

_MOST_PLANS = 128
_MOST_BYTES = 32 * 2**20


@dataclass(slots=True, eq=False)
class Plan:
    """What a program knows of one set of input shapes. Its later fields are filled on demand."""

    shapes: tuple[Ints, ...]
    is_serial: bool
    """The run is too small for BLAS to use several threads."""
    needs: Needs | None = None
    frame: list[Any] | None = None
    """The frame after the prologue, without inputs. The cache takes it back to make room."""


class ShapeCache:
    """A program's plans. The oldest go first when they are too many or their frames too large."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._plans: dict[tuple[Ints, ...], tuple[Plan, int]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, shapes: tuple[Ints, ...]) -> Plan | None:
        found = self._plans.get(shapes)
        return None if found is None else found[0]

    def keep(self, plan: Plan, frame: list[Any], nbytes: int) -> None:
        """Give the plan this frame, which holds `nbytes` of its own, while there is room."""
        if nbytes > _MOST_BYTES:
            return
        with self._lock:
            if plan.shapes in self._plans:
                self._evict(plan.shapes)
            plan.frame = frame
            self._plans[plan.shapes] = plan, nbytes
            self.nbytes += nbytes
            while len(self._plans) > _MOST_PLANS or self.nbytes > _MOST_BYTES:
                self._evict(next(iter(self._plans)))

    def _evict(self, shapes: tuple[Ints, ...]) -> None:
        plan, nbytes = self._plans.pop(shapes)
        plan.frame = None
        self.nbytes -= nbytes
