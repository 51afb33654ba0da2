"""Tensors that callers see in one shape and the model in another, as Triton's `reshape` has it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tenserve.errors import InvalidRequest
from tenserve_engine import ValueSpec


class Reshape(NamedTuple):
    """The caller's shape and the model's. Their -1s, taken in order, stand for equal sizes."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]


def outer_spec(spec: ValueSpec, reshapes: Mapping[str, Reshape]) -> ValueSpec:
    if spec.name not in reshapes:
        return spec
    return replace(spec, shape=tuple(None if n < 0 else n for n in reshapes[spec.name].outer))


def reshape_values(
    values: dict[str, Any], reshapes: Mapping[str, Reshape], *, inward: bool
) -> None:
    """Reshape values in place: `inward` to the model's shapes, or else to the caller's."""
    for name in values.keys() & reshapes.keys():
        array, (outer, inner) = values[name], reshapes[name]
        source, target = (outer, inner) if inward else (inner, outer)
        pairs = list(zip(source, array.shape, strict=False))
        if array.ndim != len(source) or any(wanted not in (-1, size) for wanted, size in pairs):
            raise InvalidRequest(
                f"{name!r} has shape {list(array.shape)}, but its reshape takes {list(source)}"
            )
        free = (size for wanted, size in pairs if wanted < 0)
        values[name] = array.reshape([next(free) if size < 0 else size for size in target])
