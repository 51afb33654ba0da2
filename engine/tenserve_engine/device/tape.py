"""Records the launches of a stretch of steps, to repeat them later without any Python between.

Kernels plan from shapes and strides alone. So a stretch can be rehearsed on stand-ins, whose
memory is never touched, and what it launches holds for all arrays that are laid out alike.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tenserve_engine.device.arena import Arena
from tenserve_engine.device.routine import MAX_OPERANDS, Job
from tenserve_engine.device.workspace import MOST_COST_AT_ONCE, current
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32, UINT8

_ABSOLUTE = -1


class NeedsElements(BaseException):
    """Ends a rehearsal in which a step reads elements. No handler of errors should see it."""


class _View(NamedTuple):
    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Tape:
    """Its bases are the stretch's inputs, followed by the buffers that it needs."""

    def __init__(self, recorder: "_Recorder", outputs: Sequence[Any]) -> None:
        self._buffers = [(size,) for size in recorder.sizes]
        self._scripts = [np.array(rows, np.int64) for rows in recorder.scripts if rows]
        self._scratch, self._kept = recorder.scratch, recorder.kept
        self._outputs = [recorder.recipe_for(output) for output in outputs]
        self.size = max(sum(recorder.sizes), sum(output.nbytes for output in outputs))

    def play(self, inputs: Sequence[Any], check: Callable[[], None]) -> list[Any]:
        workspace = current.get()
        bases = (*inputs, *[workspace.empty(shape, UINT8) for shape in self._buffers])
        for script in self._scripts:
            check()
            workspace.perform(script, bases, self._scratch)
        return [
            np.ndarray(x.shape, x.dtype, bases[x.base], x.offset, x.strides)
            if type(x) is _View
            else x
            for x in self._outputs
        ]


def record(
    rehearse: Callable[[list[Array]], Sequence[Any]], inputs: Sequence[Array], known: Sequence[bool]
) -> Tape | None:
    """The tape of `rehearse`, if it has one. It may read the elements of `known` inputs."""
    context = contextvars.copy_context()
    try:
        recorder: Any = _Recorder(current.get().threads, inputs, known)
        context.run(current.set, recorder)
        return Tape(recorder, context.run(rehearse, recorder.stand_ins))
    except NeedsElements:
        return None


def refuse_to_settle() -> None:
    raise NeedsElements


class _Recorder:
    """Stands in for a workspace."""

    settle = staticmethod(refuse_to_settle)

    def __init__(self, threads: int, inputs: Sequence[Array], known: Sequence[bool]) -> None:
        self.threads = threads
        self.sizes: list[int] = []
        self.scripts: list[list[list[int]]] = [[]]
        self.scratch = 0
        self.kept: list[object] = []
        self._cost = 0
        self._inputs = inputs
        self._places: dict[int, tuple[int, int]] = {}
        """By the identity of a block of memory: its base, and the address that offsets are from."""
        self._outgrown: list[int] = []
        self._arena = Arena(lambda block: self._outgrown.append(self._places.pop(id(block))[0]))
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

    lasting = empty

    def launch(self, code: int, job: Job, *operands: Array | None) -> None:
        places = [(_ABSOLUTE, 0)] * MAX_OPERANDS
        for position, operand in enumerate(operands):
            if operand is not None:
                places[position] = self._place_of(operand)
                self.kept += [operand] if places[position][0] == _ABSOLUTE else []
        fields = np.frombuffer(job.packed, np.uint8)
        self.kept.append(job.packed)
        bases, offsets = zip(*places, strict=True)
        if self._cost > MOST_COST_AT_ONCE * self.threads:
            self._cost = 0
            self.scripts.append([])
        self.scripts[-1].append([code, fields.ctypes.data, *offsets, *bases])
        self._cost += job.cost
        self.scratch = max(self.scratch, job.scratch)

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
