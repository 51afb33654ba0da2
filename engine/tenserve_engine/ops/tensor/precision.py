"""Computing in a type that numpy is fast and accurate in, and rounding back."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from tenserve_engine.ir import Array, dtypes

_Function = TypeVar("_Function", bound=Callable[..., Any])


def widened(x: Array) -> Array:
    """Floats narrower than float32 as float32, and anything else as it is."""
    if x.itemsize < 4 and dtypes.is_float(x.dtype):
        return x.astype(np.float32)
    return x


def as_float(x: Array) -> Array:
    """In float32 or float64, whichever holds the values."""
    return x.astype(np.float32 if x.itemsize < 4 else np.float64)


def in_float(function: _Function) -> _Function:
    """Let a function of float32 or float64 take other types too, and answer in the same type."""

    @wraps(function)
    def rounded(x: Array, /, *others: Any, **attributes: Any) -> Any:
        if x.dtype.char in "fd":
            return function(x, *others, **attributes)
        return function(as_float(x), *others, **attributes).astype(x.dtype)

    return cast(_Function, rounded)
