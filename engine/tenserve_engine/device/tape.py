"""Records the launches of a series of steps, to repeat them later without any Python between.

Kernels plan from shapes and strides alone. So steps can be rehearsed on stand-ins, whose memory
is never touched, and what they launch holds for all arrays that are laid out alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tenserve_engine.device.arena import SLACK, Arena
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import MAX_OPERANDS, Code, Job
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32, UINT8

# numpy keeps blocks of under 1 KiB for reuse itself, and hands them out sooner than the arena does.
_SMALLEST_FROM_ARENA = 1024 - SLACK
_ABSOLUTE = -1
"""In place of a base: the offset is an address, of a weight or a table that the tape keeps."""


class NeedsElements(BaseException):
    """Ends a rehearsal in which a step reads elements. No handler of errors should see it."""


class _View(NamedTuple):
    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Tape:
    """Recorded launches. Their operands are offsets into bases: the inputs, then the buffers."""

    def __init__(self, recorder: "_Recorder", outputs: Sequence[Any]) -> None:
        self._sizes = recorder.sizes
        self._script = np.array(recorder.script, np.int64)
        self._scratch_bytes, self._kept = recorder.scratch_bytes, recorder.kept
        self._outputs = [recorder.recipe_for(output) for output in outputs]
        self.size = max(sum(recorder.sizes), sum(output.nbytes for output in outputs))
        """The bytes that one play allocates."""

    def play(self, launcher: Launcher, inputs: Sequence[Any]) -> list[Any]:
        bases = [*inputs]
        for size in self._sizes:
            is_small = size < _SMALLEST_FROM_ARENA
            bases.append(
                np.empty(size + SLACK, UINT8) if is_small else launcher.empty((size,), UINT8)
            )
        if len(self._script):
            launcher.replay(self._script, tuple(bases), self._scratch_bytes)
        outputs = []
        for output in self._outputs:
            if type(output) is _View:
                base, offset, shape, strides, dtype = output
                output = np.ndarray(shape, dtype, bases[base], offset, strides)
            outputs.append(output)
        return outputs


def record(
    rehearse: Callable[[Launcher, list[Array]], Sequence[Any]],
    threads: int,
    inputs: Sequence[Array],
    known: Sequence[bool],
) -> Tape | None:
    """The tape of `rehearse`, or None if it reads the elements of an input that is not `known`."""
    try:
        recorder = _Recorder(threads, inputs, known)
        return Tape(recorder, rehearse(recorder, recorder.stand_ins))
    except NeedsElements:
        return None


class _Recorder:
    """The `Launcher` of a rehearsal, which notes launches and runs none."""

    def __init__(self, threads: int, inputs: Sequence[Array], known: Sequence[bool]) -> None:
        self.threads = threads
        self.fallback_reason: str | None = None
        self.sizes: list[int] = []
        self.script: list[list[int]] = []
        self.scratch_bytes = 0
        self.kept: list[object] = []
        self._inputs = inputs
        # By the identity of a block of memory: its base, and the address that offsets are from.
        places: dict[int, tuple[int, int]] = {}
        outgrown: list[int] = []
        self._places, self._outgrown = places, outgrown
        # Capturing `self` would make a cycle that keeps the request's inputs until a collection.
        self._arena = Arena(lambda block: outgrown.append(places.pop(id(block))[0]))
        pairs = enumerate(zip(inputs, known, strict=True))
        self.stand_ins = [
            x.copy() if is_known else self._stand_in(i, x) for i, (x, is_known) in pairs
        ]

    def empty(self, shape: tuple[int, ...], dtype: DType = FLOAT32) -> Array:
        array = self._arena.empty(shape, dtype)
        if id(array.base) not in self._places:
            if not self._outgrown:
                self._outgrown.append(len(self._inputs) + len(self.sizes))
                self.sizes.append(0)
            self._places[id(array.base)] = self._outgrown.pop(), array.ctypes.data
        buffer = self._places[id(array.base)][0] - len(self._inputs)
        self.sizes[buffer] = max(self.sizes[buffer], array.nbytes)
        return array

    detached = empty

    def launch(self, code: Code, job: Job, /, **operands: Array | None) -> None:
        places = [(_ABSOLUTE, 0)] * MAX_OPERANDS
        for position, array in enumerate(code.routine.arrange(job, operands)):
            if array is not None:
                places[position] = self._place_of(array)
                if places[position][0] == _ABSOLUTE:
                    self.kept.append(array)
        self.kept.append(job.packed)
        bases, offsets = zip(*places, strict=True)
        job_address = np.frombuffer(job.packed, np.uint8).ctypes.data
        self.script.append([code.address, job_address, *offsets, *bases])
        self.scratch_bytes = max(self.scratch_bytes, job.scratch_bytes)

    def sync(self) -> None:
        raise NeedsElements

    def replay(self, script: Array, bases: tuple[Array, ...], scratch_bytes: int) -> None:
        raise NeedsElements

    def recipe_for(self, output: Any) -> Any:
        """How to make an output again or, if it depends only on shapes, the output itself."""
        if not isinstance(output, np.ndarray):
            raise NeedsElements
        base, offset = self._place_of(output)
        if base == _ABSOLUTE:
            constant = output.view()
            constant.setflags(write=False)
            return constant
        # numpy makes views only of buffers that are contiguous.
        if not output.size or (
            base < len(self._inputs) and not self._inputs[base].flags.c_contiguous
        ):
            raise NeedsElements
        return _View(base, offset, output.shape, output.strides, output.dtype)

    def _place_of(self, array: Array) -> tuple[int, int]:
        owner: Any = array
        while owner is not None and id(owner) not in self._places:
            owner = getattr(owner, "base", None)
        base, start = (_ABSOLUTE, 0) if owner is None else self._places[id(owner)]
        return base, array.ctypes.data - start

    def _stand_in(self, index: int, x: Array) -> Array:
        if x.dtype.kind not in "fiub":
            raise NeedsElements
        low, high = byte_bounds(x) if x.size else (x.ctypes.data,) * 2
        block = np.empty(high - low + 1, np.uint8)
        stand_in = np.ndarray(x.shape, x.dtype, block, x.ctypes.data - low, x.strides)
        self._places[id(block)] = index, stand_in.ctypes.data
        return stand_in
