"""Finds the stretches of a program that read no data, and replays those whose layouts recur."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from tenserve_engine.errors import EngineError
from tenserve_engine.ir import Array
from tenserve_engine.kernels import tape, workspace
from tenserve_engine.runtime.executor import Run, current_run
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.program import Step, Stretch

_FEWEST_STEPS = 3
_MOST_LAYOUTS = 256
_MOST_KEY_ELEMENTS = 64
_SEEN_ONCE = object()


def stretches_of(
    steps: Sequence[Step], frame: list[Any], outputs: Sequence[int], measured: set[int]
) -> Iterator[Stretch]:
    """`measured` has the slots whose elements follow from shapes, and which steps may read."""
    last_read = {slot: index for index, step in enumerate(steps) for slot in step.sources}
    last_read |= dict.fromkeys(outputs, len(steps))
    end = 0
    for reads_data, group in groupby(steps, lambda step: step.reads_data):
        run = tuple(group)
        end += len(run)
        if reads_data or len(run) < _FEWEST_STEPS:
            yield Stretch(run, None)
            continue
        made = [slot for step in run for slot in (step.target, *step.others)]
        read = {slot for step in run for slot in step.sources if frame[slot] is None}
        inputs = sorted(read.difference(made))
        live = [slot for slot in made if last_read.get(slot, -1) >= end]
        yield Stretch(run, _Replay(run, inputs, live, measured))


class _Replay:
    def __init__(
        self, steps: Sequence[Step], inputs: list[int], outputs: list[int], measured: set[int]
    ) -> None:
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        self._measured = [slot in measured for slot in inputs]
        self._spent = {slot for step in steps for slot in step.spent}.intersection(inputs)
        self._tapes: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()

    def __call__(self, frame: list[Any], run: Run) -> bool:
        """Do the steps' work and say so, or leave it to them."""
        inputs = [frame[slot] for slot in self._inputs]
        key: list[Any] = [workspace.current.get().threads]
        for x, measured in zip(inputs, self._measured, strict=True):
            if type(x) is not np.ndarray or (measured and x.size > _MOST_KEY_ELEMENTS):
                return False
            key += x.dtype, x.shape, x.tobytes() if measured else x.strides
        found = self._tapes.get(layouts := tuple(key), False)
        if found is False or found is _SEEN_ONCE:
            found = self._record(frame, inputs) if found else _SEEN_ONCE
            with self._lock:
                self._tapes[layouts] = found
                if len(self._tapes) > _MOST_LAYOUTS:
                    del self._tapes[next(iter(self._tapes))]
        if not isinstance(found, tape.Tape) or not run.has_room_for(found.size):
            return False
        for slot, output in zip(self._outputs, found.play(inputs, run.check), strict=True):
            frame[slot] = output
        for slot in self._spent:
            frame[slot] = None
        return True

    def _record(self, frame: list[Any], inputs: list[Array]) -> tape.Tape | None:
        try:
            return tape.record(partial(self._rehearse, frame.copy()), inputs, self._measured)
        except EngineError:
            return None  # The steps themselves will report it.

    def _rehearse(self, frame: list[Any], stand_ins: list[Array]) -> list[Any]:
        for slot, stand_in in zip(self._inputs, stand_ins, strict=True):
            frame[slot] = stand_in
        run = Run(RunOptions(), (), tape.refuse_to_settle, replays=False)
        current_run.set(run)
        run.execute(self._steps, frame)
        return [frame[slot] for slot in self._outputs]
