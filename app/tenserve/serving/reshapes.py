"""Tensors that callers see in one shape and the model in another, as Triton's `reshape` has it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tenserve.errors import InvalidRequest
from tenserve_engine import ValueSpec


class Reshape(NamedTuple):
    """Each -1 of one shape stands for the same size as the matching -1 of the other."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]


def outer_spec(spec: ValueSpec, reshapes: Mapping[str, Reshape]) -> ValueSpec:
    if spec.name not in reshapes:
        return spec
    return replace(spec, shape=tuple(None if n < 0 else n for n in reshapes[spec.name].outer))


def reshape_values(
    values: dict[str, Any], reshapes: Mapping[str, Reshape], *, inward: bool
) -> None:
    """Give each value that has a reshape its other shape."""
    for name in values.keys() & reshapes.keys():
        (source, target), array = reshapes[name][:: 1 if inward else -1], values[name]
        pairs = list(zip(source, array.shape, strict=False))
        if array.ndim != len(source) or any(wanted not in (-1, size) for wanted, size in pairs):
            raise InvalidRequest(
                f"{name!r} has shape {list(array.shape)}, but its reshape takes {list(source)}"
            )
        free = (size for wanted, size in pairs if wanted < 0)
        values[name] = array.reshape([next(free) if size < 0 else size for size in target])
