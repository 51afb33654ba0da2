"""Checks what a caller sends against the model's types, and converts it for the operators."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.signature.specs import ValueSpec, spell_shape


def admitter(spec: ValueSpec, admitted: Any) -> Callable[[Any], Any]:
    """A quicker `admit` for values of the type, dtype and shape of one that it has accepted."""
    is_plain = type(admitted) is np.ndarray and admitted.dtype != dtypes.STRING
    if (
        is_plain
        and spec.dtype is not None
        and spec.kind == "tensor"
        and admitted.dtype == spec.dtype
    ):
        return _read_only
    return partial(admit, spec)


def admit(spec: ValueSpec, given: Any) -> Any:
    """`given` in the form that operators expect, read-only, or an error that says what is off."""
    if spec.kind == "tensor":
        if type(given) is np.ndarray:
            return _admit_array(spec, given)
        if isinstance(given, np.ndarray | np.generic):
            return _admit_array(spec, np.asarray(given))
        if spec.dtype is None and spec.shape is None and isinstance(given, list):
            return [admit(spec, item) for item in given]
        raise InputError(
            f"input {spec.name!r} must be a numpy array of {spec}, but got {type(given).__name__}"
        )
    element = spec.element or ValueSpec(spec.name)
    if spec.kind == "optional":
        return None if given is None else admit(element, given)
    if spec.kind == "sequence" and isinstance(given, list | tuple):
        return [admit(element, item) for item in given]
    if spec.kind == "map" and isinstance(given, Mapping):
        key_type = str if spec.dtype == dtypes.STRING else int | np.integer
        if all(isinstance(key, key_type) for key in given):
            return {key: _admit_entry(element, item) for key, item in given.items()}
        raise InputError(f"input {spec.name!r} must be {spec}, but has keys of another type")
    raise InputError(f"input {spec.name!r} must be {spec}, but got {type(given).__name__}")


def _admit_entry(spec: ValueSpec, item: Any) -> Any:
    """A map's numbers take its type, since Python's own do not tell float from double."""
    if spec.kind != "tensor" or (isinstance(item, np.ndarray) and item.ndim):
        return admit(spec, item)
    if spec.dtype is None:
        return item
    if isinstance(item, np.ndarray | np.generic):
        item = item.item()
    if spec.dtype == dtypes.STRING:
        if isinstance(item, str):
            return item
    elif isinstance(item, int | float):
        with suppress(ArithmeticError, ValueError), np.errstate(over="raise"):
            number = spec.dtype.type(item)
            if dtypes.is_float(spec.dtype) or number == item:
                return number
    wanted = dtypes.name_of(spec.dtype)
    raise InputError(f"input {spec.name!r} must have {wanted} values, but holds {item!r:.60}")


def _admit_array(spec: ValueSpec, array: Array) -> Array:
    if array.dtype is not spec.dtype or array.dtype is dtypes.STRING:
        array = _converted(spec, array)
    shape = spec.shape
    if shape is not None and shape != array.shape:
        if len(shape) != array.ndim:
            raise InputError(
                f"input {spec.name!r} must have rank {len(shape)}, shape {spell_shape(shape)}, "
                f"but got rank {array.ndim}, shape {spell_shape(array.shape)}"
            )
        for axis, size in enumerate(array.shape):
            if size != shape[axis] and isinstance(shape[axis], int):
                raise InputError(
                    f"input {spec.name!r} must have size {shape[axis]} on axis {axis}, "
                    f"shape {spell_shape(shape)}, but got shape {spell_shape(array.shape)}"
                )
    return _read_only(array)


def _read_only(array: Array) -> Array:
    array = array.view() if array.flags.aligned else array.copy()
    array.setflags(False)  # type: ignore[call-arg]  # `write`, which is slower by keyword.
    return array


def _converted(spec: ValueSpec, array: Array) -> Array:
    if array.dtype.kind in "OSUT" and (spec.dtype is None or spec.dtype == dtypes.STRING):
        return _as_text(spec, array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    if array.dtype not in spec.also_accepts:
        raise InputError(
            f"input {spec.name!r} must be {dtypes.name_of(spec.dtype)}, "
            f"but got {dtypes.name_of(array.dtype)}"
        )
    narrowed = array.astype(spec.dtype)
    if (changed := array[narrowed != array]).size:
        raise InputError(f"input {spec.name!r} is {spec.dtype}, which cannot hold {changed[0]}")
    return narrowed


def _as_text(spec: ValueSpec, array: Array) -> Array:
    try:
        items = [s.decode() if isinstance(s, bytes) else s for s in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"input {spec.name!r} must be UTF-8 text: {error}") from None
    for item in items:
        if not isinstance(item, str):
            raise InputError(f"input {spec.name!r} must be text, but holds {type(item).__name__}")
    return np.array(items, object).reshape(array.shape)
