"""The ways in which calls share a run of the engine. Nothing here waits or keeps state."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tenserve.serving.calls import Call
from tenserve_engine import Batching, Model, Packing, RunOptions, RunResult, ValueSpec

_MAX_COMPARED_BYTES = 2**18
_TOKENS = "tokens"
"""The kind and the key of every packed call."""


class Shape(NamedTuple):
    """How a call may be batched."""

    joiner: "Joiner"
    kind: Hashable
    """Calls of one kind cost about the same for each unit of size."""
    key: Hashable = None
    """Calls with equal keys may share a run. One with None runs alone."""
    rows: int = 1
    row_size: int = 1
    """The size of a row in the joiner's own unit, such as tokens."""
    divisible: bool = False
    """Whether its rows may be spread over several runs."""


class Rows(NamedTuple):
    """Some rows of one call; most often all of them."""

    call: Call
    shape: Shape
    start: int
    stop: int


class UnevenOutput(Exception):
    """An output lacks one slice for each row, although the proof said that it would have it."""


class Joiner(Protocol):
    """One way to run calls together and still give each the answer that it gets alone."""

    def classify(self, call: Call) -> Shape | None:
        """The call's shape, or None if this joiner cannot take it."""

    def run(
        self, parts: Sequence[Rows], outputs: list[str] | None, options: RunOptions
    ) -> list[RunResult]:
        """One result for each part, with the outputs that its call asks for."""


def joiners_for(engine: Model, packing: Packing) -> list[Joiner]:
    """The joiners that a model is proved to allow, best first."""
    concat = Concat(engine) if engine.batching.safe else None
    pack = Pack(engine, concat) if packing.packs else None
    return [joiner for joiner in (pack, concat) if joiner]


def packing_of(engine: Model) -> Packing:
    """Whether the service packs a model's calls. The first call runs the proof, which is slow."""
    axes = engine.batching.input_axes
    if engine.batching.safe and all(_has_one_size(spec, axes[spec.name]) for spec in engine.inputs):
        return Packing(False, "its requests cannot differ in length, so they are simply joined")
    return engine.packing


def _has_one_size(spec: ValueSpec, batch_axis: int | None) -> bool:
    sizes = enumerate(spec.shape or ())
    return all(isinstance(size, int) for axis, size in sizes if axis != batch_axis)


class Solo:
    """Runs each call by itself."""

    def __init__(self, engine: Model) -> None:
        self._engine = engine

    def classify(self, call: Call) -> Shape:
        shapes = [(name, getattr(value, "shape", None)) for name, value in call.inputs.items()]
        return Shape(self, tuple(shapes))

    def run(
        self, parts: Sequence[Rows], outputs: list[str] | None, options: RunOptions
    ) -> list[RunResult]:
        return [self._engine.run(parts[0].call.inputs, outputs=outputs, options=options)]


class Concat:
    """Joins calls of equal shape along the batch axis."""

    def __init__(self, engine: Model) -> None:
        self._engine, self._batching = engine, engine.batching

    def classify(self, call: Call) -> Shape | None:
        axes = self._batching.input_axes
        if len(call.inputs) != len(axes):
            return None
        kind, shared, sizes, elements = [], [], set(), 0
        for name, axis in axes.items():
            value = call.inputs.get(name)
            if not isinstance(value, np.ndarray) or (axis is not None and axis >= value.ndim):
                return None
            shape = value.shape
            if axis is None:
                shared.append(_identity(value))
            else:
                sizes.add(shape[axis])
                elements += value.size
                shape = shape[:axis] + shape[axis + 1 :]
            kind.append((value.dtype, shape))
        # Empty rows cost nothing to send, so there could be billions of pieces.
        if len(sizes) != 1 or not elements or not self._batching.admits(call.inputs):
            return None
        return Shape(self, tuple(kind), (*kind, *shared), sizes.pop(), divisible=True)

    def run(
        self, parts: Sequence[Rows], outputs: list[str] | None, options: RunOptions
    ) -> list[RunResult]:
        call, shape, start, stop = parts[0]
        if len(parts) == 1 and stop - start == shape.rows:
            return [self._engine.run(call.inputs, outputs=outputs, options=options)]
        axes = self._batching.input_axes
        inputs = {name: _join(parts, name, axis) for name, axis in axes.items()}
        return self._split(self._engine.run(inputs, outputs=outputs, options=options), parts)

    def _split(self, result: RunResult, parts: Sequence[Rows]) -> list[RunResult]:
        axes, rows = self._batching.output_axes, sum(part.stop - part.start for part in parts)
        for name, value in result.items():
            shape = (len(value),) if isinstance(value, list) else np.shape(value)
            if (axis := axes[name]) is not None and shape[axis : axis + 1] != (rows,):
                raise UnevenOutput(f"output {name!r} has shape {list(shape)} for {rows} rows")
        results = []
        end = 0
        for call, _, start, stop in parts:
            begin, end = end, end + stop - start
            own = RunResult()
            for name, value in result.items():
                if name in call.outputs:
                    own[name] = _rows(value, axes[name], begin, end)
            results.append(own)
        return results


class Pack:
    """Gives calls of any lengths one pass, with no padding. Their size is counted in tokens."""

    def __init__(self, engine: Model, concat: Concat | None) -> None:
        """Without `concat`, a call's rows may depend on each other, and it is never cut."""
        self._engine, self._packing, self._concat = engine, engine.packing, concat

    def classify(self, call: Call) -> Shape | None:
        tokens = self._packing.tokens(call.inputs)
        if tokens is None or len(call.inputs) != len(self._engine.inputs):
            return None
        joined = self._concat.classify(call) if self._concat else None
        if joined is None or tokens % joined.rows:
            return Shape(self, _TOKENS, _TOKENS, 1, tokens)
        return Shape(self, _TOKENS, _TOKENS, joined.rows, tokens // joined.rows, divisible=True)

    def run(
        self, parts: Sequence[Rows], outputs: list[str] | None, options: RunOptions
    ) -> list[RunResult]:
        if self._concat and self._are_alike(parts, self._concat):
            return self._concat.run(parts, outputs, options)
        requests = [self._inputs_of(part) for part in parts]
        results = self._engine.run_many(requests, outputs=outputs, options=options)
        for part, result in zip(parts, results, strict=True):
            for name in result.keys() - part.call.outputs:
                del result[name]
        return results

    @staticmethod
    def _are_alike(parts: Sequence[Rows], concat: Concat) -> bool:
        """Whether the parts have equal shapes, in which case joining costs less than packing."""
        if len({part.shape.row_size for part in parts}) > 1:
            return False
        keys = {shape and shape.key for shape in (concat.classify(part.call) for part in parts)}
        return len(keys) == 1 and None not in keys

    def _inputs_of(self, part: Rows) -> Mapping[str, Any]:
        if part.stop - part.start == part.shape.rows:
            return part.call.inputs
        axes = self._engine.batching.input_axes
        return {name: _join([part], name, axis) for name, axis in axes.items()}


def rejoined(results: Sequence[RunResult], batching: Batching) -> RunResult:
    """The outputs of a call that was cut, from those of its pieces in order."""
    axes = batching.output_axes
    return RunResult(
        {name: _concatenated([each[name] for each in results], axes[name]) for name in results[0]}
    )


def _join(parts: Sequence[Rows], name: str, axis: int | None) -> Any:
    if axis is None:
        return parts[0].call.inputs[name]
    arrays = [
        call.inputs[name]
        if stop - start == shape.rows
        else _rows(call.inputs[name], axis, start, stop)
        for call, shape, start, stop in parts
    ]
    return np.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]


def _rows(value: Any, axis: int | None, start: int, stop: int) -> Any:
    if axis is None:
        return value
    return value[(slice(None),) * axis + (slice(start, stop),)] if axis else value[start:stop]


def _concatenated(values: list[Any], axis: int | None) -> Any:
    if axis is None:
        return values[0]
    if isinstance(values[0], list):
        return [row for value in values for row in value]
    return np.concatenate(values, axis)


def _identity(array: np.ndarray[Any, Any]) -> Hashable:
    """A token that is equal only for equal arrays. Large ones cost too much to compare."""
    if array.nbytes > _MAX_COMPARED_BYTES:
        return object()
    return tuple(array.flat) if array.dtype == object else array.tobytes()
