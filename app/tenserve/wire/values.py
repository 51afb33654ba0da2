"""A model's inputs from plain JSON, where the model supplies every type."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.wire.arrays import read_array
from tenserve.wire.datatypes import BOOL, TEXT, DType
from tenserve.wire.documents import Reserve, count_items, unlimited
from tenserve_engine import ValueSpec

T = TypeVar("T")

# What each item of a sequence or a map costs beyond its elements, here and in the engine.
ITEM_BYTES = 512
_BOOLEAN = re.compile(rb"true|false")


def read_inputs(
    specs: Sequence[ValueSpec], given: Mapping[str, msgspec.Raw], reserve: Reserve = unlimited
) -> dict[str, Any]:
    """The `inputs` of a `PredictRequest`, as the engine takes them."""
    return {
        name: _read_value(find_input(specs, name), memoryview(raw), reserve)
        for name, raw in given.items()
    }


def find_input(specs: Sequence[ValueSpec], name: str) -> ValueSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise InvalidRequest(f"there is no input {name!r:.200}; the inputs are {list_names(specs)}")


def list_names(specs: Sequence[ValueSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs) or "none"


def fit_shape(spec: ValueSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` if the input takes it. A scalar and a list of one stand in for each other."""
    wanted = spec.shape
    if wanted is None:
        return shape
    if len(wanted) != len(shape):
        if (wanted, shape) in (((), (1,)), ((1,), ())):
            return () if shape else (1,)
        fault = f"rank {len(wanted)}", f"rank {len(shape)}, "
    else:
        for axis, size in enumerate(wanted):
            if size != shape[axis] and isinstance(size, int):
                fault = f"size {size} on axis {axis}", ""
                break
        else:
            return shape
    sizes = ", ".join("?" if size is None else str(size) for size in wanted)
    raise InvalidRequest(
        f"input {spec.name!r} must have {fault[0]}, shape [{sizes}], "
        f"but got {fault[1]}shape {list(shape)}"
    )


def _read_value(spec: ValueSpec, text: memoryview, reserve: Reserve) -> Any:
    element = spec.element or spec
    if spec.kind == "optional":
        return None if bytes(text[:5]) == b"null" else _read_value(element, text, reserve)
    if spec.kind == "sequence":
        items = _take_apart(spec, text, list[msgspec.Raw], reserve)
        return [_read_value(element, memoryview(item), reserve) for item in items]
    if spec.kind == "map":
        form: Any = dict[str, msgspec.Raw] if spec.dtype == TEXT else dict[int, msgspec.Raw]
        entries = _take_apart(spec, text, form, reserve)
        return {
            key: _read_entry(element, memoryview(item), reserve) for key, item in entries.items()
        }
    array = read_array(spec.name, text, _dtype_for(spec, text), reserve)
    if not array.size and spec.shape and array.ndim < len(spec.shape):
        # Nothing can be nested in an empty list, so the model supplies the remaining sizes.
        rest = (size if isinstance(size, int) else 0 for size in spec.shape[array.ndim :])
        array = array.reshape(*array.shape, *rest)
    return array.reshape(fit_shape(spec, array.shape))


def _read_entry(spec: ValueSpec, text: memoryview, reserve: Reserve) -> Any:
    value = _read_value(spec, text, reserve)
    return value[()] if isinstance(value, np.ndarray) else value


def _take_apart(spec: ValueSpec, text: memoryview, form: type[T], reserve: Reserve) -> T:
    reserve(count_items(text) * ITEM_BYTES)
    try:
        return msgspec.json.decode(text, type=form)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"input {spec.name!r} must be {spec}: {error}") from None


def _dtype_for(spec: ValueSpec, text: memoryview) -> DType:
    if spec.dtype is None:
        raise InvalidRequest(f"the model gives no type for input {spec.name!r}, so use /infer")
    if BOOL in spec.also_accepts and _BOOLEAN.search(text):
        return BOOL
    return spec.dtype
