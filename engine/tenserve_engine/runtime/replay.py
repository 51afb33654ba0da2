"""Finds the segments of a block that read no data, and replays those whose layouts recur."""

import enum
import threading
from collections.abc import Iterator, Sequence
from contextvars import copy_context
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from tenserve_engine.device import tape
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.errors import EngineError
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import VIEW
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.runtime.executor import Run
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.steps import Block, Segment, Step

_FEWEST_STEPS = 3
_MOST_LAYOUTS = 256
_MOST_KEY_ELEMENTS = 64


class _NoTape(enum.Enum):
    """Why a set of layouts has no tape."""

    YET = "The layouts have been seen; they are recorded if they come again."
    EVER = "With these layouts a step reads elements."


def segments_of(steps: Sequence[Step], block: Block) -> Iterator[Segment]:
    """Cut a block's steps wherever Python starts or stops reading data."""
    last_read = {slot: index for index, step in enumerate(steps) for slot in step.sources}
    last_read |= dict.fromkeys(block.outputs, len(steps))
    end = 0
    for reads_data, group in groupby(steps, lambda step: step.reads_data):
        run = tuple(group)
        end += len(run)
        if reads_data or (len(run) < _FEWEST_STEPS and not any(map(_does_work, run))):
            yield Segment(run, None)
            continue
        made = [slot for step in run for slot in step.targets]
        read = {slot for step in run for slot in step.sources if block.frame[slot] is None}
        inputs = sorted(read.difference(made))
        live = [slot for slot in made if last_read.get(slot, -1) >= end]
        yield Segment(run, _Replay(run, inputs, live, block))


def _does_work(step: Step) -> bool:
    """Whether the step may launch a kernel, which is slower to plan than to replay."""
    return bool(step.bodies) or step.kernel not in (None, VIEW)


class _Replay:
    """The tapes of one segment, by the layouts of its inputs."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[int], outputs: Sequence[int], block: Block
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.spent: Sequence[int] = [s for step in steps for s in step.spent if s in inputs]
        self._steps, self._frame = steps, block.frame
        self._holds_shapes = [slot in block.shape_slots for slot in inputs]
        self._shape_positions = [at for at, holds in enumerate(self._holds_shapes) if holds]
        self._tapes: dict[tuple[Any, ...], tape.Tape | _NoTape] = {}
        self._lock = threading.Lock()

    def play(self, run: Run, inputs: list[Any]) -> list[Any] | None:
        launcher = run.launcher
        assert launcher is not None
        threads = launcher.threads
        # The key has all that the launches depend on.
        key: list[Any] = [threads]
        for x in inputs:
            if type(x) is not np.ndarray:
                return None
            key += x.dtype, x.shape, x.strides
        for position in self._shape_positions:
            if inputs[position].size > _MOST_KEY_ELEMENTS:
                return None
            key.append(inputs[position].tobytes())
        layouts = tuple(key)
        found = self._tapes.get(layouts)
        if not isinstance(found, tape.Tape) and found is not _NoTape.EVER:
            found = _NoTape.YET if found is None else self._record(inputs, threads)
            self._keep(layouts, found)
        if not isinstance(found, tape.Tape) or (run.meter and not run.meter.admits(found.size)):
            return None
        return found.play(launcher, inputs)

    def _keep(self, layouts: tuple[Any, ...], found: tape.Tape | _NoTape) -> None:
        with self._lock:
            self._tapes[layouts] = found
            if len(self._tapes) > _MOST_LAYOUTS:
                del self._tapes[next(iter(self._tapes))]

    def _record(self, inputs: list[Array], threads: int) -> tape.Tape | _NoTape:
        record = partial(tape.record, self._rehearse, threads, inputs, self._holds_shapes)
        try:
            return copy_context().run(record) or _NoTape.EVER
        except EngineError:
            # The steps themselves will report it, and a run with more memory may yet succeed.
            return _NoTape.YET

    def _rehearse(self, recorder: Launcher, stand_ins: list[Array]) -> list[Any]:
        frame = self._frame.copy()
        for slot, stand_in in zip(self.inputs, stand_ins, strict=True):
            frame[slot] = stand_in
        options = RunOptions(memory_limit=memory_limit.get())
        run = Run(options, None, recorder, replays=False)
        run.execute(self._steps, frame)
        return [frame[slot] for slot in self.outputs]
