"""Loop."""

import itertools
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, Graph, TensorType, Value, ValueType, dims, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.flow.joins import Types, infer_iterations
from tenserve_engine.ops.flow.operands import (
    ARRAY_OVERHEAD,
    as_condition,
    as_integer,
    as_tensor,
    describe,
)
from tenserve_engine.ops.registry import Body, op
from tenserve_engine.ops.site import Site, Unknown


def _types(site: Site) -> Types:
    body: Graph = site["body"]
    carried = [None if value is None else value.type for value in site.node.inputs[2:]]
    controls = [
        TensorType(dtype, _control_shape(value.type))
        for dtype, value in zip((dtypes.INT64, dtypes.BOOL), body.inputs, strict=False)
    ]
    final, slices = infer_iterations(site, body, controls, carried, [], first_output=1)
    trips = _trips(site, body)
    return [*final, *(_stacked_type(slice_type, trips) for slice_type in slices)]


def _control_shape(declared: ValueType | None) -> tuple[int, ...]:
    """The counter and the condition are scalars, unless the body declares them as vectors."""
    is_vector = isinstance(declared, TensorType) and len(declared.shape or ()) == 1
    return (1,) if is_vector else ()


def _trips(site: Site, body: Graph) -> Dim:
    starts = not site.has(1) or _is_true(site.value(1))
    condition = body.outputs[0]
    while condition.producer and condition.producer.op_type == "Identity":
        condition = condition.producer.operands[0]
    if not (starts and (condition is body.inputs[1] or _is_true(condition))):
        return dims.unknown()
    try:
        (count,) = site.dims(0)
        return dims.maximum(count, 0)
    except (Unknown, TypeError, ValueError):
        return dims.unknown()


def _is_true(value: Value) -> bool:
    known = value.contents
    return known is not None and known.dtype == dtypes.BOOL and bool(known.all())


def _stacked_type(slice_type: ValueType | None, trips: Dim) -> ValueType | None:
    if not isinstance(slice_type, TensorType):
        return None
    if slice_type.shape is None:
        return slice_type
    # With no iteration, nothing tells the loop a size that is not a plain number.
    runs = dims.is_nonnegative(trips - 1)
    sizes = (d if runs or isinstance(d, int) else dims.unknown() for d in slice_type.shape)
    return TensorType(slice_type.dtype, (trips, *sizes))


@op("Loop", types=_types)
def loop(
    trip_count: Array | None = None,
    condition: Array | None = None,
    /,
    *carried: Any,
    body: Body,
) -> tuple[Any, ...]:
    """A body that gives false ends the loop even if the node has no condition input.

    The standard has that value ignored, but ONNX Runtime obeys it and exporters rely on that.
    """
    counter_shape, condition_shape = map(_control_shape, body.input_types[:2])
    true = np.ones(condition_shape, np.bool_)
    true.flags.writeable = False
    going = condition is None or as_condition(condition)
    limit = None if trip_count is None else as_integer(trip_count, "the trip count")
    first_slice = len(carried) + 1
    histories: list[list[Array]] = [[] for _ in body.output_types[first_slice:]]
    held = 0
    for iteration in itertools.count() if limit is None else range(limit):
        if not going:
            break
        results = body(np.array(iteration, np.int64).reshape(counter_shape), true, *carried)
        going, carried = as_condition(results[0]), tuple(results[1:first_slice])
        for history, result in zip(histories, results[first_slice:], strict=False):
            piece = checked_slice(result, history[0] if history else None)
            held += 2 * piece.nbytes + ARRAY_OVERHEAD  # Stacking copies every piece.
            reserve(held)
            # A view would keep all of the array that it was cut from.
            history.append(piece if piece.base is None else piece.copy())
    pairs = zip(histories, body.output_types[first_slice:], strict=False)
    return *carried, *(np.stack(h) if h else _no_slices(known) for h, known in pairs)


def checked_slice(result: Any, first: Array | None) -> Array:
    """One iteration's part of a scan output, which must be like the first iteration's."""
    piece = as_tensor(result, "a scan output")
    if first is not None and (piece.shape != first.shape or piece.dtype != first.dtype):
        raise OperatorError(
            f"a scan output changed from {describe(first)} to {describe(piece)} between "
            "iterations. Collect values of different shapes in a sequence"
        )
    return piece


def _no_slices(slice_type: ValueType | None) -> Array:
    if not isinstance(slice_type, TensorType) or slice_type.dtype is None:
        raise OperatorError("the loop ran no iteration, so the type of a scan output is not known")
    sizes = (size if isinstance(size, int) else 0 for size in slice_type.shape or ())
    return np.empty((0, *sizes), slice_type.dtype)
