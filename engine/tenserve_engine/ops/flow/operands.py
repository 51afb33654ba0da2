"""Checks on the values that steer control flow and fill sequences."""

from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes

ARRAY_OVERHEAD = 128
"""The bytes that an array takes besides its elements, which matter when a loop keeps many."""


def as_condition(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "bi":
        raise OperatorError(f"the condition must be one boolean, not {describe(value)}")
    return bool(value.item())


def as_integer(value: Any, what: str) -> int:
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "iu":
        raise OperatorError(f"{what} must be one integer, not {describe(value)}")
    return int(value.item())


def as_tensor(value: Any, what: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise OperatorError(f"{what} must be a tensor, not {describe(value)}")
    return value


def as_sequence(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise OperatorError(f"the input must be a sequence, not {describe(value)}")
    return value


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtypes.name_of(value.dtype)}{list(value.shape)}"
    if value is None:
        return "an empty optional"
    return "a sequence" if isinstance(value, list) else "a map"
