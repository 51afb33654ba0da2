"""Scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, TensorType, ValueType, dims
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.flow.joins import Types, infer_iterations
from tenserve_engine.ops.flow.loop import checked_slice
from tenserve_engine.ops.flow.operands import as_tensor
from tenserve_engine.ops.registry import Body, op
from tenserve_engine.ops.site import Site, Unknown, normalize_axis


def _types(site: Site) -> Types:
    inputs = [site.value(position).type for position in range(len(site.node.inputs))]
    state, scanned = _divided(inputs, site["num_scan_inputs"])
    in_axes = _one_each("scan_input_axes", site["scan_input_axes"], len(scanned))
    slices = list(map(_without_axis, scanned, in_axes))
    length = _size_of(scanned[0], in_axes[0])
    final, outputs = _infer_body(site, state, slices)
    out_axes = site["scan_output_axes"] or (0,) * len(outputs)
    return [*final, *(_with_axis(t, a, length) for t, a in zip(outputs, out_axes, strict=False))]


def _batched_types(site: Site) -> Types:
    inputs = [site.value(position).type for position in range(1, len(site.node.inputs))]
    rows = [_without_axis(value_type, 0) for value_type in inputs]
    state, scanned = _divided(rows, site["num_scan_inputs"])
    batch, length = _size_of(inputs[-1], 0), _size_of(scanned[0], 0)
    final, outputs = _infer_body(site, state, [_without_axis(t, 0) for t in scanned])
    stacked = (_with_axis(value_type, 0, length) for value_type in outputs)
    return [_with_axis(value_type, 0, batch) for value_type in (*final, *stacked)]


def _infer_body(site: Site, state: Types, slices: Types) -> tuple[Types, Types]:
    body = site["body"]
    if len(body.outputs) < len(state):
        raise Unknown
    return infer_iterations(site, body, [], state, slices, first_output=0)


def _size_of(value_type: ValueType | None, axis: int) -> Dim:
    if isinstance(value_type, TensorType) and value_type.shape is not None:
        return value_type.shape[axis]
    return dims.unknown()


def _without_axis(value_type: ValueType | None, axis: int) -> ValueType | None:
    if not isinstance(value_type, TensorType) or value_type.shape is None:
        return value_type
    axis = normalize_axis(axis, len(value_type.shape))
    return TensorType(value_type.dtype, value_type.shape[:axis] + value_type.shape[axis + 1 :])


def _with_axis(value_type: ValueType | None, axis: int, size: Dim) -> ValueType | None:
    if not isinstance(value_type, TensorType):
        return None
    shape = value_type.shape
    if shape is None or not -len(shape) - 1 <= axis <= len(shape):
        return TensorType(value_type.dtype)
    axis %= len(shape) + 1
    return TensorType(value_type.dtype, (*shape[:axis], size, *shape[axis:]))


@op("Scan", since=9, types=_types)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> tuple[Any, ...]:
    state, scanned = _divided(inputs, num_scan_inputs)
    produced = len(body.output_types) - len(state)
    in_axes = _one_each("scan_input_axes", scan_input_axes, len(scanned))
    in_steps = _steps("scan_input_directions", scan_input_directions, len(scanned))
    out_axes = _one_each("scan_output_axes", scan_output_axes, produced)
    out_steps = _steps("scan_output_directions", scan_output_directions, produced)
    series = [
        np.moveaxis(x, normalize_axis(axis, as_tensor(x, "a scan input").ndim), 0)[::step]
        for x, axis, step in zip(scanned, in_axes, in_steps, strict=True)
    ]
    final, stacks = _iterate(body, state, series)
    return *final, *(
        np.moveaxis(stack[::step], 0, normalize_axis(axis, stack.ndim))
        for stack, axis, step in zip(stacks, out_axes, out_steps, strict=True)
    )


@op("Scan", since=8, until=8, types=_batched_types)
def scan_batches(
    lengths: Array | None,
    /,
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
) -> tuple[Array, ...]:
    """In opset 8, axis 0 is a batch and axis 1 is scanned, each row up to its own length."""
    state, scanned = _divided(inputs, num_scan_inputs)
    steps = _steps("directions", directions, len(scanned))
    shapes = [list(as_tensor(x, "an input").shape) for x in inputs]
    leading = shapes[-1][:2]
    agree = [s[: 1 if i < len(state) else 2] for i, s in enumerate(shapes)]
    if len(leading) < 2 or agree != [leading[:1]] * len(state) + [leading] * len(scanned):
        raise OperatorError(f"inputs of shapes {shapes} share no batch size and sequence length")
    batch, longest = leading
    if batch == 0:
        raise OperatorError("the batch is empty. Send at least one row")
    if lengths is None:
        lengths = np.full(batch, longest)
    if lengths.shape != (batch,) or lengths.min() < 0 or lengths.max() > longest:
        raise OperatorError(f"sequence_lens must be {batch} lengths from 0 to {longest}")

    outputs: list[Array] = []
    for row, length in enumerate(lengths.tolist()):
        series = [x[row, :length][::step] for x, step in zip(scanned, steps, strict=True)]
        final, stacks = _iterate(body, [x[row, ...] for x in state], series)
        results = [*final, *(_padded(stack, longest) for stack in stacks)]
        outputs = outputs or _allocate(batch, results)
        _store(outputs, row, results)
    return tuple(outputs)


def _iterate(
    body: Body, state: Sequence[Any], series: Sequence[Array]
) -> tuple[Sequence[Any], list[Array]]:
    """Run the body along axis 0 of each series; gives the final state and the stacked outputs."""
    length, kept = len(series[0]), len(state)
    if len(body.output_types) < kept:
        raise OperatorError(f"its body must give a new value for each of its {kept} states")
    if any(len(x) != length for x in series):
        raise OperatorError(f"the scan inputs differ in length: {[len(x) for x in series]}")
    if length == 0:
        # Only the body knows the shapes of its outputs, so it runs once on blank slices.
        blanks = (_padded(x, 1)[0, ...] for x in series)
        return state, _allocate(0, body(*state, *blanks)[kept:])
    stacks: list[Array] = []
    for index in range(length):
        results = body(*state, *[x[index, ...] for x in series])
        state = results[:kept]
        stacks = stacks or _allocate(length, results[kept:])
        _store(stacks, index, results[kept:])
    return state, stacks


def _allocate(length: int, pieces: Sequence[Any]) -> list[Array]:
    reserve(length * sum(checked_slice(piece, None).nbytes for piece in pieces))
    return [np.empty((length, *piece.shape), piece.dtype) for piece in pieces]


def _store(stacks: Sequence[Array], index: int, pieces: Sequence[Any]) -> None:
    for stack, piece in zip(stacks, pieces, strict=True):
        slot = stack[index, ...]
        slot[...] = checked_slice(piece, slot)


def _padded(stack: Array, length: int) -> Array:
    (padded,) = _allocate(length, [np.empty(stack.shape[1:], stack.dtype)])
    padded[: len(stack)] = stack
    padded[len(stack) :] = "" if stack.dtype == object else 0
    return padded


def _divided(inputs: Sequence[Any], scanned: int) -> tuple[Sequence[Any], Sequence[Any]]:
    if not 1 <= scanned <= len(inputs):
        raise OperatorError(f"num_scan_inputs must be from 1 to {len(inputs)}, not {scanned}")
    return inputs[:-scanned], inputs[-scanned:]


def _one_each(name: str, given: tuple[int, ...], count: int) -> tuple[int, ...]:
    if given and len(given) != count:
        raise OperatorError(f"{name} must have {count} entries, not {len(given)}")
    return given or (0,) * count


def _steps(name: str, directions: tuple[int, ...], count: int) -> list[int]:
    if not set(directions) <= {0, 1}:
        raise OperatorError(f"{name} must hold only 0 and 1, not {list(directions)}")
    return [-1 if backward else 1 for backward in _one_each(name, directions, count)]
