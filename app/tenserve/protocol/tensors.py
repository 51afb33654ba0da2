"""How a model's values travel as the protocol's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.protocol.classification import best_classes
from tenserve.serving.model import ServedModel
from tenserve.wire.datatypes import Array, DType, datatype_of, dtype_of
from tenserve.wire.documents import Reserve
from tenserve.wire.values import ITEM_BYTES, fit_shape
from tenserve_engine import ValueSpec

_MAX_ELEMENTS = 2**48


def as_tensor_spec(spec: ValueSpec) -> ValueSpec:
    """How a value travels as a tensor: a sequence is stacked, and a map gives its values."""
    if spec.element is None:
        return spec
    inner = as_tensor_spec(spec.element)
    if spec.kind == "map":
        return ValueSpec(spec.name, dtype=inner.dtype, shape=(None,))
    shape = inner.shape
    if spec.labels is not None:
        shape = (len(spec.labels),)
    if spec.kind == "sequence" and shape is not None:
        shape = (None, *shape)
    return ValueSpec(spec.name, dtype=inner.dtype, shape=shape, also_accepts=inner.also_accepts)


def input_layout(
    spec: ValueSpec, datatype: str, shape: Sequence[int]
) -> tuple[DType, tuple[int, ...]]:
    """The type and shape to read a tensor in, if the input takes the ones that it declares."""
    if spec.element is not None:
        held = _held(spec)
        is_stacked = held.kind == "sequence" and held.element and held.element.kind == "tensor"
        if held.kind != "tensor" and not (is_stacked and shape):
            raise _needs_predict(spec)
        spec = as_tensor_spec(held)
    dtype = dtype_of(datatype)
    if dtype is None or not (
        spec.dtype is None or dtype == spec.dtype or dtype in spec.also_accepts
    ):
        wanted = "a datatype such as FP32" if spec.dtype is None else datatype_of(spec.dtype)
        raise InvalidRequest(f"input {spec.name!r} must be {wanted}, but got {datatype!r:.60}")
    sizes = fit_shape(spec, tuple(shape))
    if 0 in sizes and math.prod(filter(None, sizes)) > _MAX_ELEMENTS:
        raise InvalidRequest(f"input {spec.name!r} has a shape too large for any array: {[*sizes]}")
    return dtype, sizes


def input_value(spec: ValueSpec, array: Array, reserve: Reserve) -> Any:
    """What the model takes for a tensor that was read in its `input_layout`."""
    if spec.element is None or _held(spec).kind == "tensor":
        return array
    if len(array) and not array.size:
        raise _needs_predict(spec)
    reserve(len(array) * ITEM_BYTES)
    return [array[index, ...] for index in range(len(array))]


def output_tensor(model: ServedModel, name: str, value: Any, classes: int = 0) -> Array:
    """An output as a tensor or, if some `classes` are asked for, as the best of them."""
    array = value if isinstance(value, np.ndarray) else _stacked(model, name, value)
    return best_classes(model, name, array, classes) if classes else array


def _held(spec: ValueSpec) -> ValueSpec:
    return spec.element if spec.kind == "optional" and spec.element else spec


def _needs_predict(spec: ValueSpec) -> InvalidRequest:
    return InvalidRequest(f"input {spec.name!r} is {spec}, which needs /predict")


def _stacked(model: ServedModel, name: str, value: Any) -> Array:
    spec = as_tensor_spec(model.outputs.get(name) or model.engine.spec(name))
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        labels = model.outputs[name].labels if name in model.outputs else None
        value = [[row[label] for label in labels or value[0]] for row in value]
    elif isinstance(value, list) and not value:
        sizes = (size if isinstance(size, int) else 0 for size in (spec.shape or ())[1:])
        return np.empty((0, *sizes), spec.dtype or np.float32)
    elif isinstance(value, list):
        if len({np.shape(item) for item in value}) > 1:
            raise InvalidRequest(f"output {name!r} holds unlike shapes, which needs /predict")
        return np.stack(value)
    return np.array(value, spec.dtype)
