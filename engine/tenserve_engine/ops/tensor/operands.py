"""Reading and checking operands and attributes."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, TypeAlias

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops.site import normalize_axis


def integers(operand: Array, name: str) -> list[int]:
    if operand.dtype.kind not in "iu":
        raise not_integers(operand, name)
    elements: list[int] = (operand if operand.ndim == 1 else operand.ravel()).tolist()
    return elements


def integer(operand: Array, name: str) -> int:
    return integers(scalar(operand, name), name)[0]


def scalar(operand: Array, name: str) -> Array:
    """Exporters often write a one-element vector where the standard wants a scalar."""
    if operand.size != 1:
        raise OperatorError(f"{name} must be one value, but has shape {list(operand.shape)}")
    return operand.reshape(()) if operand.ndim else operand


def sizes(operand: Array, name: str) -> list[int]:
    elements = integers(operand, name)
    if elements and min(elements) < 0:
        raise OperatorError(f"{name} must not be negative, but got {elements}")
    return elements


def along(x: Array, axis: int, *index: Any) -> Array:
    """Index from this axis on. The result is an array even where it is one element."""
    picked: Array = x[(slice(None),) * axis + index + (...,)]
    return picked


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) != len(normalized):
        raise OperatorError(f"axes {normalized} name an axis twice")
    return normalized


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OperatorError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def positive(name: str, value: int) -> int:
    if value < 1:
        raise OperatorError(f"{name} is {value}; it must be at least 1")
    return value


Positive: TypeAlias = Annotated[int, positive]
"""An attribute that is refused at load unless it is at least 1."""


def require_shape(name: str, x: Array, *shape: int) -> None:
    if x.shape != shape:
        raise OperatorError(f"{name} has shape {list(x.shape)}; it must be {list(shape)}")


def require_rank(name: str, x: Array, *counts: int) -> None:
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


def require_min_rank(x: Array, least: int, name: str = "the input") -> None:
    if x.ndim < least:
        raise OperatorError(f"{name} needs at least {least} axes, but has shape {list(x.shape)}")


def require_square(x: Array) -> None:
    require_min_rank(x, 2)
    if x.shape[-1] != x.shape[-2]:
        raise OperatorError(f"the matrices in shape {list(x.shape)} are not square")


def require_indices(indices: Array, axis: int, size: int) -> None:
    if indices.dtype.kind not in "iu":
        raise not_integers(indices, "indices")
    for index in (int(indices.max()), int(indices.min())) if indices.size else ():
        if not -size <= index < size:
            remedy = f". Use indices from {-size} to {size - 1}" if size else ""
            raise OperatorError(f"index {index} is outside axis {axis} of size {size}{remedy}")


def not_integers(operand: Array, name: str) -> OperatorError:
    return OperatorError(f"{name} must be integers, not {dtypes.name_of(operand.dtype)}")


def mixed_types(*operands: Array) -> OperatorError:
    names = " and ".join(dict.fromkeys(dtypes.name_of(operand.dtype) for operand in operands))
    return OperatorError(f"the inputs are {names}, but must be of one type. Insert a Cast")


def unbroadcastable(*shapes: Sequence[int]) -> OperatorError:
    spelled = " and ".join(str(list(shape)) for shape in shapes)
    return OperatorError(f"shapes {spelled} do not broadcast: aligned sizes must be equal or 1")


def require_broadcast_to(operand: Array, shape: Sequence[int], name: str) -> None:
    """For operands that may be stretched to a shape, but must not stretch it."""
    aligned = zip(operand.shape[::-1], shape[::-1], strict=False)
    if operand.ndim > len(shape) or any(size not in (1, target) for size, target in aligned):
        raise OperatorError(
            f"{name} has shape {list(operand.shape)}, which does not broadcast to {list(shape)}"
        )
