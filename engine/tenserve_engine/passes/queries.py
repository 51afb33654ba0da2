"""Questions that rules ask about values."""

import math

import numpy as np

from tenserve_engine.ir import Array, Expr, Node, Shape, Value
from tenserve_engine.ir.dtypes import FLOAT32


def is_float32(*values: Value | None) -> bool:
    return all(value is None or value.dtype == FLOAT32 for value in values)


def producer_of(value: Value) -> Node:
    """For a value that a pattern has matched as the output of a node."""
    assert value.producer is not None
    return value.producer


def input_of(value: Value, position: int) -> Value | None:
    """An input of the node that produces `value`; None if it is skipped."""
    return value.producer.input(position) if value.producer else None


def number(value: Value | None, beside: Value | None = None) -> float | None:
    """A constant's one number, unless it is NaN or would add axes to the operand `beside` it."""
    if value is None or value.constant is None or value.constant.size != 1:
        return None
    if value.dtype != FLOAT32 or (beside and value.constant.ndim > (beside.rank or 0)):
        return None
    item = float(value.constant.item())
    return None if math.isnan(item) else item


def listed(value: Value | None) -> list[int] | None:
    """A constant's elements: None if it is no constant, and an empty list if it is left out."""
    if value is None:
        return []
    return None if value.constant is None else list(value.constant.ravel().tolist())


def is_about(given: float | None, expected: float) -> bool:
    """Equal but for the rounding of a constant to float32."""
    return given is not None and math.isclose(given, expected, rel_tol=2e-6)


def along_axis(value: Value, tensor: Value, axis: int) -> Array | None:
    """A finite constant that varies only along this axis of `tensor`, as a vector of its size."""
    constant, shape = value.constant, tensor.shape
    if constant is None or not shape or constant.ndim > len(shape) or value.dtype != FLOAT32:
        return None
    size = shape[axis]
    aligned = (1,) * (len(shape) - constant.ndim) + constant.shape
    if not isinstance(size, int) or aligned[axis] not in (1, size):
        return None
    if constant.size != aligned[axis] or not np.isfinite(constant).all():
        return None
    return np.array(np.broadcast_to(constant.ravel(), size))


def may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes are most likely the same: they differ only where both are symbolic."""
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(
        x == y or (isinstance(x, Expr) and isinstance(y, Expr)) for x, y in pairs
    )


def integers(*items: int) -> Value:
    return Value.of(np.array(items, np.int64))
