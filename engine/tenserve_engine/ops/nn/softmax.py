"""Softmax and its relatives. Before opset 13, all axes from `axis` onward form a single row."""

import math
from collections.abc import Callable

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import normalize_axis
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.strided import with_long_runs

_SMALL = 4096


def softmax_rows(x: Array) -> Array:
    """The softmax of each row of a matrix with at least one column, with no preliminaries."""
    # One row's numbers are quicker to broadcast than columns are, and give the same bits.
    is_one = len(x) == 1
    largest = x.item(x.argmax()) if is_one else np.maximum.reduce(x, 1, keepdims=True)
    weights: Array = np.exp(x - largest)
    weights /= np.add.reduce(weights, None) if is_one else np.add.reduce(weights, 1, keepdims=True)
    return weights


def _below_largest(x: Array, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    wide = with_long_runs(widened(x), axis)
    largest = np.maximum.reduce(wide, axis, keepdims=True, initial=-np.inf)
    shifted: Array = wide - largest
    return shifted


@op("Softmax", since=13, shape=like_input, rows=batch_rules.all_but("axis"))
def softmax(x: Array, /, *, axis: int = -1) -> Array:
    if x.dtype is FLOAT32 and x.ndim == 2 and axis in (1, -1) and 0 < x.size <= _SMALL:
        return softmax_rows(x)
    weights = _below_largest(x, axis)
    np.exp(weights, out=weights)
    weights /= np.add.reduce(weights, axis, keepdims=True)
    return weights.astype(x.dtype, copy=False)


@op("LogSoftmax", since=13, shape=like_input, rows=batch_rules.all_but("axis"))
def log_softmax(x: Array, /, *, axis: int = -1) -> Array:
    shifted = _below_largest(x, axis)
    # The largest term is 1. Leaving it out keeps a log-probability near 0 from rounding to 0.
    largest = shifted == 0
    others = np.exp(shifted)
    others -= largest
    ties = np.add.reduce(largest, axis, shifted.dtype, keepdims=True) - 1
    shifted -= np.log1p(np.add.reduce(others, axis, keepdims=True) + ties)
    return shifted.astype(x.dtype, copy=False)


@op("Hardmax", since=13, shape=like_input, rows=batch_rules.all_but("axis"))
def hardmax(x: Array, /, *, axis: int = -1) -> Array:
    axis = normalize_axis(axis, x.ndim)
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, widened(x).argmax(axis, keepdims=True), 1, axis)
    return y


def flattened(function: Callable[[Array], Array]) -> Callable[..., Array]:
    def on_rows(x: Array, /, *, axis: int = 1) -> Array:
        axis = normalize_axis(axis, x.ndim)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)

    return on_rows


for _name, _function in ("Softmax", softmax), ("LogSoftmax", log_softmax), ("Hardmax", hardmax):
    op(_name, until=12, shape=like_input, rows=batch_rules.before("axis"))(flattened(_function))
