"""A model's inputs and outputs as callers see them, and the check of what callers send."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import (
    Array,
    Dim,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
    dims,
    dtypes,
)

# A dimension with a longer formula tells a reader no more than an unknown one.
_MAX_FORMULA_LENGTH = 64


@dataclass(frozen=True, slots=True)
class ValueSpec:
    """The type of an input, an output or any other value. None stands for what is not known."""

    name: str
    kind: Literal["tensor", "sequence", "map", "optional"] = "tensor"
    dtype: DType | None = None
    """A tensor's element type, or a map's key type. Text is `object`."""
    shape: tuple[int | str | None, ...] | None = None
    """Each dimension is a size, a name or None; the last two take any size."""
    element: "ValueSpec | None" = None
    """What a sequence or an optional holds, or a map's values."""
    also_accepts: tuple[DType, ...] = ()
    """Other element types that an input takes when their values fit."""
    labels: tuple[int | str, ...] | None = None
    """The keys, in order, of an output that is a sequence of maps with fixed keys."""

    @property
    def size(self) -> int | None:
        """The number of elements, if the shape is fixed."""
        fixed = [size for size in self.shape or () if isinstance(size, int)]
        return None if self.shape is None or len(fixed) < len(self.shape) else math.prod(fixed)

    @property
    def nbytes(self) -> int | None:
        """The bytes in an array of this type, if its shape is fixed and it holds no text."""
        if self.size is None or self.dtype is None or self.dtype == dtypes.STRING:
            return None
        return self.size * self.dtype.itemsize

    def to_json(self) -> dict[str, Any]:
        """The name, the type as `str` spells it, and a tensor's parts, in JSON's types."""
        is_typed_tensor = self.kind == "tensor" and self.dtype is not None
        return {
            "name": self.name,
            "type": str(self),
            "dtype": self._dtype_name() if is_typed_tensor else None,
            "shape": None if self.shape is None else list(self.shape),
        } | ({} if self.labels is None else {"labels": list(self.labels)})

    def _dtype_name(self) -> str:
        return "any" if self.dtype is None else dtypes.name_of(self.dtype)

    def __str__(self) -> str:
        dtype = self._dtype_name()
        if self.kind == "tensor":
            return dtype + ("" if self.shape is None else _spell(self.shape))
        return f"{self.kind}<{f'{dtype}, ' if self.kind == 'map' else ''}{self.element}>"


def spec_of(name: str, value_type: ValueType | None) -> ValueSpec:
    match value_type:
        case TensorType(dtype, shape):
            sizes = None if shape is None else tuple(map(_public_dim, shape))
            return ValueSpec(name, "tensor", dtype, sizes)
        case SequenceType(element):
            return ValueSpec(name, "sequence", element=spec_of(name, element))
        case OptionalType(element):
            return ValueSpec(name, "optional", element=spec_of(name, element))
        case MapType(key, element):
            return ValueSpec(name, "map", key, element=spec_of(name, element))
    return ValueSpec(name)


def is_complete(spec: ValueSpec) -> bool:
    if spec.element is not None:
        return spec.element.dtype is not None
    return spec.dtype is not None and spec.shape is not None and None not in spec.shape


def completed(spec: ValueSpec, other: ValueSpec) -> ValueSpec:
    """`spec`, with what it leaves unknown taken from `other` unless the two disagree."""
    if spec.kind != other.kind:
        is_blank = spec.kind == "tensor" and spec.dtype is None and spec.shape is None
        return replace(other, labels=spec.labels or other.labels) if is_blank else spec
    shape = other.shape if spec.shape is None else spec.shape
    if shape and other.shape and len(shape) == len(other.shape):
        shape = tuple(b if a is None else a for a, b in zip(shape, other.shape, strict=True))
    return replace(
        spec,
        dtype=other.dtype if spec.dtype is None else spec.dtype,
        shape=shape,
        element=spec.element and other.element and completed(spec.element, other.element),
        labels=spec.labels or other.labels,
    )


def _public_dim(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    if not all(symbol.name for symbol in dims.symbols_of(dim)):
        return None
    text = str(dim)
    return text if len(text) <= _MAX_FORMULA_LENGTH or dims.as_symbol(dim) else None


def _spell(shape: tuple[int | str | None, ...]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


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
                f"input {spec.name!r} must have rank {len(shape)}, shape {_spell(shape)}, "
                f"but got rank {array.ndim}, shape {_spell(array.shape)}"
            )
        for axis, size in enumerate(array.shape):
            if size != shape[axis] and isinstance(shape[axis], int):
                raise InputError(
                    f"input {spec.name!r} must have size {shape[axis]} on axis {axis}, "
                    f"shape {_spell(shape)}, but got shape {_spell(array.shape)}"
                )
    array = array.view() if array.flags.aligned else array.copy()
    array.setflags(write=False)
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
