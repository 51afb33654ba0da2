"""Arithmetic between tensors, with broadcasting."""

import operator
from functools import reduce
from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, dims
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import mixed_types, unbroadcastable
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import BROADCASTING, each_element


def combine(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    """Apply a ufunc to operands of one type, which numpy would otherwise promote."""
    if a.dtype != b.dtype:
        raise mixed_types(a, b)
    try:
        result: Array = ufunc(a, b)
    except ValueError:
        raise unbroadcastable(a.shape, b.shape) from None
    return result


@op("Add", since=7, values=each_element(operator.add), **BROADCASTING)
def add(a: Array, b: Array, /) -> Array:
    return combine(np.add, a, b)


@op("Sub", since=7, values=each_element(operator.sub), **BROADCASTING)
def sub(a: Array, b: Array, /) -> Array:
    return combine(np.subtract, a, b)


@op("Mul", since=7, values=each_element(operator.mul), **BROADCASTING)
def mul(a: Array, b: Array, /) -> Array:
    return combine(np.multiply, a, b)


def _truncate(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    floored = a // b
    if (dims.is_nonnegative(a) and dims.is_nonnegative(b)) or floored * b == a:
        return floored
    return dims.apply(_truncate, a, b, nonnegative=False)


def _require_nonzero(divisor: Array) -> None:
    if not divisor.all():
        raise OperatorError("an integer is divided by zero")


@op("Div", since=7, values=each_element(_truncated_quotient), **BROADCASTING)
def div(a: Array, b: Array, /) -> Array:
    if a.dtype.kind not in "iu":
        return combine(np.divide, a, b)
    _require_nonzero(b)
    # Removing the remainder first makes numpy's floor division round toward zero.
    return combine(np.floor_divide, a - combine(np.fmod, a, b), b)


def _remainder_values(site: Site) -> Array:
    def remainder(a: Dim, b: Dim) -> Dim:
        return a - _truncated_quotient(a, b) * b if site["fmod"] else a % b

    return np.asarray(each_element(remainder)(site), object)


@op("Mod", since=10, values=_remainder_values, **BROADCASTING)
def mod(a: Array, b: Array, /, *, fmod: Literal[0, 1] = 0) -> Array:
    if a.dtype.kind in "iu":
        _require_nonzero(b)
    remainder = combine(np.fmod if fmod else np.remainder, widened(a), widened(b))
    return remainder.astype(a.dtype, copy=False)


@op("Pow", since=7, **BROADCASTING)
def power(base: Array, exponent: Array, /) -> Array:
    x = widened(base)
    small = exponent.item() if exponent.size == 1 and exponent.ndim <= x.ndim else None
    if small == 2:
        result = x * x
    elif small == 3:
        result = x * x * x
    elif x.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        result = _integer_power(x, exponent)
    else:
        # A float32 would round away the parity of a large integer exponent.
        common = x.dtype if x.dtype.kind == "f" and exponent.dtype == base.dtype else np.float64
        result = combine(np.power, np.asarray(x, common), np.asarray(exponent, common))
    return result.astype(base.dtype, copy=False)


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1."""
    magnitude = np.abs(exponent).astype(np.uint64)
    whole = combine(np.power, base.astype(np.uint64), magnitude)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _fold(ufunc: np.ufunc, inputs: tuple[Array, ...]) -> Array:
    return reduce(lambda a, b: combine(ufunc, a, b), inputs)


@op("Max", since=6, values=each_element(lambda *ds: reduce(dims.maximum, ds)), **BROADCASTING)
def maximum(*inputs: Array) -> Array:
    return _fold(np.maximum, inputs)


@op("Min", since=6, values=each_element(lambda *ds: reduce(dims.minimum, ds)), **BROADCASTING)
def minimum(*inputs: Array) -> Array:
    return _fold(np.minimum, inputs)


@op("Sum", since=6, **BROADCASTING)
def total(*inputs: Array) -> Array:
    return _fold(np.add, tuple(map(widened, inputs))).astype(inputs[0].dtype, copy=False)


@op("Mean", since=6, **BROADCASTING)
def mean(*inputs: Array) -> Array:
    return (total(*map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype, copy=False)
