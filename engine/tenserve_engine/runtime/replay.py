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
from tenserve_engine.ops.budget import memory_limit
from tenserve_engine.runtime.executor import Run
from tenserve_engine.runtime.options import RunOptions
from tenserve_engine.runtime.steps import Block, Segment, Step

_FEWEST_STEPS = 3
_MOST_LAYOUTS = 256
_MOST_KEY_ELEMENTS = 64


class _NoTape(enum.Enum):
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
        if reads_data or len(run) < _FEWEST_STEPS:
            yield Segment(run, None)
            continue
        made = [slot for step in run for slot in step.targets]
        read = {slot for step in run for slot in step.sources if block.frame[slot] is None}
        inputs = sorted(read.difference(made))
        live = [slot for slot in made if last_read.get(slot, -1) >= end]
        yield Segment(run, _Replay(run, inputs, live, block.shape_slots))


class _Replay:
    """The tapes of one segment, by the layouts of its inputs."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: list[int],
        outputs: list[int],
        shape_slots: frozenset[int],
    ) -> None:
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        self._holds_shapes = [slot in shape_slots for slot in inputs]
        self._spent = {slot for step in steps for slot in step.spent}.intersection(inputs)
        self._tapes: dict[tuple[Any, ...], tape.Tape | _NoTape] = {}
        self._lock = threading.Lock()

    def __call__(self, frame: list[Any], run: Run) -> bool:
        """Do the steps' work and say so, or leave it to them."""
        inputs = [frame[slot] for slot in self._inputs]
        launcher = run.launcher
        assert launcher is not None
        threads = launcher.threads
        layouts = self._layouts_of(inputs, threads)
        if layouts is None:
            return False
        found = self._tapes.get(layouts)
        if found is None or found is _NoTape.YET:
            found = _NoTape.YET if found is None else self._record(frame, inputs, threads)
            self._keep(layouts, found)
        if isinstance(found, _NoTape) or not run.admits(found.size):
            return False
        for slot, output in zip(self._outputs, found.play(launcher, inputs), strict=True):
            frame[slot] = output
        for slot in self._spent:
            frame[slot] = None
        return True

    def _layouts_of(self, inputs: list[Any], threads: int) -> tuple[Any, ...] | None:
        """All that the launches depend on."""
        key: list[Any] = [threads]
        for x, holds_shapes in zip(inputs, self._holds_shapes, strict=True):
            if type(x) is not np.ndarray or (holds_shapes and x.size > _MOST_KEY_ELEMENTS):
                return None
            key += x.dtype, x.shape, x.tobytes() if holds_shapes else x.strides
        return tuple(key)

    def _keep(self, layouts: tuple[Any, ...], found: tape.Tape | _NoTape) -> None:
        with self._lock:
            self._tapes[layouts] = found
            if len(self._tapes) > _MOST_LAYOUTS:
                del self._tapes[next(iter(self._tapes))]

    def _record(self, frame: list[Any], inputs: list[Array], threads: int) -> tape.Tape | _NoTape:
        rehearse = partial(self._rehearse, frame.copy())
        try:
            found = copy_context().run(tape.record, rehearse, threads, inputs, self._holds_shapes)
            return found or _NoTape.EVER
        except EngineError:
            # The steps themselves will report it, and a run with more memory may yet succeed.
            return _NoTape.YET

    def _rehearse(self, frame: list[Any], recorder: Launcher, stand_ins: list[Array]) -> list[Any]:
        for slot, stand_in in zip(self._inputs, stand_ins, strict=True):
            frame[slot] = stand_in
        options = RunOptions(memory_limit=memory_limit.get())
        run = Run(options, None, recorder, replays=False)
        run.execute(self._steps, frame)
        return [frame[slot] for slot in self._outputs]
