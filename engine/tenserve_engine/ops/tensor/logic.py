"""Comparisons, boolean logic and bit operations.

During analysis a truth value that depends on sizes is a dimension that is 0 or 1.
"""

import operator
from typing import Literal

import numpy as np

from tenserve_engine.ir import Array, Dim, dims
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.tensor.arithmetic import combine
from tenserve_engine.ops.tensor.operands import mixed_types, unbroadcastable
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import BROADCASTING, UNARY, each_element


def _positive(size: int) -> int:
    return int(size > 0)


def _nonzero(size: int) -> int:
    return int(size != 0)


def _zero(size: int) -> int:
    return int(size == 0)


def _is_less(a: Dim, b: Dim) -> Dim:
    if dims.is_nonnegative(a - b):
        return 0
    return 1 if dims.is_nonnegative(b - a - 1) else dims.apply(_positive, b - a)


def _is_equal(a: Dim, b: Dim) -> Dim:
    return 0 if 1 in (_is_less(a, b), _is_less(b, a)) else dims.apply(_zero, a - b)


def is_nonzero(a: Dim) -> Dim:
    return 1 if _is_equal(a, 0) == 0 else dims.apply(_nonzero, a)


@op("Equal", since=7, values=each_element(_is_equal), **BROADCASTING)
def equal(a: Array, b: Array, /) -> Array:
    return np.asarray(combine(np.equal, a, b))


@op("Less", since=7, values=each_element(_is_less), **BROADCASTING)
def less(a: Array, b: Array, /) -> Array:
    return combine(np.less, a, b)


@op("Greater", since=7, values=each_element(lambda a, b: _is_less(b, a)), **BROADCASTING)
def greater(a: Array, b: Array, /) -> Array:
    return combine(np.greater, a, b)


@op("LessOrEqual", since=12, values=each_element(lambda a, b: _is_less(a, b + 1)), **BROADCASTING)
def less_or_equal(a: Array, b: Array, /) -> Array:
    return combine(np.less_equal, a, b)


@op(
    "GreaterOrEqual", since=12, values=each_element(lambda a, b: _is_less(b, a + 1)), **BROADCASTING
)
def greater_or_equal(a: Array, b: Array, /) -> Array:
    return combine(np.greater_equal, a, b)


@op("And", since=7, values=each_element(operator.mul), **BROADCASTING)
def logical_and(a: Array, b: Array, /) -> Array:
    return combine(np.logical_and, a, b)


@op("Or", since=7, values=each_element(lambda a, b: is_nonzero(a + b)), **BROADCASTING)
def logical_or(a: Array, b: Array, /) -> Array:
    return combine(np.logical_or, a, b)


@op("Xor", since=7, values=each_element(lambda a, b: is_nonzero(a - b)), **BROADCASTING)
def logical_xor(a: Array, b: Array, /) -> Array:
    return combine(np.logical_xor, a, b)


@op("Not", values=each_element(lambda a: _is_equal(a, 0)), **UNARY)
def logical_not(x: Array, /) -> Array:
    return np.asarray(np.logical_not(x))


@op("Where", since=9, values=each_element(lambda c, x, y: y + c * (x - y)), **BROADCASTING)
def where(condition: Array, x: Array, y: Array, /) -> Array:
    if x.dtype != y.dtype:
        raise mixed_types(x, y)
    try:
        return np.where(condition, x, y)
    except ValueError:
        raise unbroadcastable(condition.shape, x.shape, y.shape) from None


@op("IsNaN", since=9, **UNARY)
def is_nan(x: Array, /) -> Array:
    return np.asarray(np.isnan(x))


@op("IsInf", since=10, **UNARY)
def is_inf(x: Array, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    found = np.asarray(np.isinf(x))
    if not detect_negative:
        found &= widened(x) > 0
    if not detect_positive:
        found &= widened(x) < 0
    return found


@op("BitwiseAnd", since=18, **BROADCASTING)
def bitwise_and(a: Array, b: Array, /) -> Array:
    return combine(np.bitwise_and, a, b)


@op("BitwiseOr", since=18, **BROADCASTING)
def bitwise_or(a: Array, b: Array, /) -> Array:
    return combine(np.bitwise_or, a, b)


@op("BitwiseXor", since=18, **BROADCASTING)
def bitwise_xor(a: Array, b: Array, /) -> Array:
    return combine(np.bitwise_xor, a, b)


@op("BitwiseNot", since=18, **UNARY)
def bitwise_not(x: Array, /) -> Array:
    return ~x


@op("BitShift", since=11, **BROADCASTING)
def bit_shift(x: Array, amount: Array, /, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return combine(np.left_shift if direction == "LEFT" else np.right_shift, x, amount)
