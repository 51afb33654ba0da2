"""Conversions between element types."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Expr, dtypes
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import dtype_attribute
from tenserve_engine.ops.site import Site, Unknown
from tenserve_engine.ops.tensor.logic import is_nonzero
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import UNARY, RulesWithValues

_TypeCode: TypeAlias = Annotated[int, lambda _, code: dtypes.from_code(code)]
_Rounding: TypeAlias = Literal["up", "down", "nearest"]

# numpy numbers the types that ml_dtypes adds from here.
_FIRST_USER_TYPE = 256
_EXPONENT_ONLY = np.dtype(ml_dtypes.float8_e8m0fnu)
_UNSIGNED_ZERO = (np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz))
_SATURATES_AT: dict[DType, float] = {
    np.dtype(ml_dtypes.float8_e4m3fn): 448,
    np.dtype(ml_dtypes.float8_e4m3fnuz): 240,
    np.dtype(ml_dtypes.float8_e5m2): 57344,
    np.dtype(ml_dtypes.float8_e5m2fnuz): 57344,
}


def convert(
    x: Array,
    dtype: DType,
    *,
    saturate: int = 1,
    round_mode: _Rounding = "up",
) -> Array:
    """What Cast does in the newest opset."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "O":
        return convert(_parsed(x, dtype), dtype, saturate=saturate, round_mode=round_mode)
    if x.dtype.kind == "c" or dtype.kind == "c":
        raise OperatorError("complex numbers cannot be cast")
    if not _is_native(x.dtype):
        x = x.astype(np.float32 if dtypes.is_float(x.dtype) else np.int8)
    if dtype.kind == "O":
        return _spelled(x)
    if _is_native(dtype):
        return x.astype(dtype, copy=False)
    if dtypes.is_integer(dtype):
        return x.astype(np.int64).astype(dtype)
    x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    if dtype == _EXPONENT_ONLY:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtype in _SATURATES_AT:
        x = x.clip(-_SATURATES_AT[dtype], _SATURATES_AT[dtype])
    return np.asarray(x).astype(dtype)


def _is_native(dtype: DType) -> bool:
    return dtype.num < _FIRST_USER_TYPE


def _to_power_of_two(x: Array, saturate: int, round_mode: _Rounding) -> Array:
    """float8e8m0 holds 2**-127 to 2**127 as a biased exponent, and 255 for NaN."""
    magnitude = abs(x).astype(np.float64)
    inside = magnitude.clip(2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(inside)
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    is_nan = np.isnan(magnitude) if saturate else inside != magnitude
    biased: Array = np.where(is_nan, 255, exponent + 126 + rounds_up)
    return np.asarray(biased.astype(np.uint8).view(_EXPONENT_ONLY))


def _each(function: Callable[[Any], Any], x: Array, dtype: Any) -> Array:
    return np.array(list(map(function, x.ravel().tolist())), dtype).reshape(x.shape)


def _parsed(x: Array, dtype: DType) -> Array:
    """Text as float64 or, to keep every digit of an integer, as its low 64 bits."""
    whole = dtypes.is_integer(dtype)

    def number(text: str) -> int | float:
        try:
            if not whole:
                return float(text)
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise OperatorError(f"the text {text[:40]!r} is not a number of type {dtype}") from None

    return _each(number, x, np.uint64 if whole else np.float64)


def _spelled(x: Array) -> Array:
    """Floats get eight digits, as in ONNX Runtime, so that lookups by their text agree."""

    def spell(number: float) -> str:
        if math.isnan(number):
            return "NaN"
        return f"{number:.8g}".replace("inf", "INF")

    return _each(spell if x.dtype.kind == "f" else "{:d}".format, x, object)


def _convert_before_24(x: Array, dtype: DType, saturate: int) -> Array:
    """Infinity did not yet saturate in the float8 types that have no negative zero."""
    if not _is_native(dtype) and dtype in _UNSIGNED_ZERO and dtypes.is_float(x.dtype):
        x = np.where(np.isinf(x), np.nan, widened(x))
    return convert(x, dtype, saturate=saturate)


def _cast_values(site: Site) -> Array:
    """Sizes keep their meaning as truth values and in the integer types that hold any of them."""
    elements, dtype = site.elements(0), site.node.outputs[0].dtype
    if elements.dtype != object or site.dtype(0) == dtypes.STRING:
        raise Unknown
    if dtype == dtypes.BOOL:
        return _each(is_nonzero, elements, object)
    if dtype not in (dtypes.INT32, dtypes.INT64):
        raise Unknown
    terms = [e.terms.values() if isinstance(e, Expr) else [e] for e in elements.flat]
    if dtype == dtypes.INT32 and any(abs(factor) >= 2**31 for each in terms for factor in each):
        raise Unknown
    return elements


_CAST: RulesWithValues = {"values": _cast_values, **UNARY}


@op("Cast", since=6, until=23, dtype=dtype_attribute("to"), **_CAST)
def cast_before_24(x: Array, /, *, to: _TypeCode, saturate: int = 1) -> Array:
    return _convert_before_24(x, dtypes.from_code(to), saturate)


@op("Cast", since=24, dtype=dtype_attribute("to"), **_CAST)
def cast(x: Array, /, *, to: _TypeCode, saturate: int = 1, round_mode: _Rounding = "up") -> Array:
    return convert(x, dtypes.from_code(to), saturate=saturate, round_mode=round_mode)


@op("CastLike", since=15, until=23, **_CAST)
def cast_like_before_24(x: Array, like: Array, /, *, saturate: int = 1) -> Array:
    return _convert_before_24(x, like.dtype, saturate)


@op("CastLike", since=24, **_CAST)
def cast_like(
    x: Array,
    like: Array,
    /,
    *,
    saturate: int = 1,
    round_mode: _Rounding = "up",
) -> Array:
    return convert(x, like.dtype, saturate=saturate, round_mode=round_mode)


def _bit_width(dtype: DType) -> int:
    if dtype == dtypes.STRING:
        raise OperatorError("text has no bit pattern to reinterpret")
    if _is_native(dtype):
        return dtype.itemsize * 8
    return int((ml_dtypes.finfo if dtypes.is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


@op("BitCast", since=26, dtype=dtype_attribute("to"), **UNARY)
def bit_cast(x: Array, /, *, to: _TypeCode) -> Array:
    dtype = dtypes.from_code(to)
    width = _bit_width(x.dtype)
    if _bit_width(dtype) != width:
        raise OperatorError(f"{x.dtype} and {dtype} differ in width. Use Cast to convert values")
    if dtype == dtypes.BOOL:
        return np.asarray(x.view(np.uint8) != 0)
    if width < 8:
        x = np.asarray(x.view(np.uint8) & (2**width - 1))
    return x.view(dtype)
