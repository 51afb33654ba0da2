"""Checks on the operands and attributes of neural network operators."""

from typing import Annotated, TypeAlias

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array


def positive(name: str, value: int) -> int:
    if value < 1:
        raise OperatorError(f"{name} is {value}; it must be at least 1")
    return value


Positive: TypeAlias = Annotated[int, positive]
"""An attribute that is refused at load unless it is at least 1."""


def require_shape(name: str, x: Array, *shape: int) -> None:
    if x.shape != shape:
        raise OperatorError(f"{name} has shape {list(x.shape)}; it must be {list(shape)}")


def require_axes(name: str, x: Array, *counts: int) -> None:
    if x.ndim not in counts:
        wanted = " or ".join(map(str, counts))
        raise OperatorError(f"{name} has shape {list(x.shape)}; it must have {wanted} axes")


def require_within(name: str, x: Array, low: int, high: int) -> None:
    if x.size and (x.min() < low or x.max() > high):
        bad = x[(x < low) | (x > high)].flat[0]
        raise OperatorError(f"{name} holds {bad}; its values must be from {low} to {high}")


def per_channel(name: str, values: Array, x: Array) -> Array:
    """One value for each channel of `x`, shaped to broadcast against it."""
    require_shape(name, values, x.shape[1])
    return values.reshape(values.shape + (1,) * (x.ndim - 2))
