"""A model's inputs and outputs as callers see them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from tenserve_engine.ir import (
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
_TRIAL_SIZES = 224, 1000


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
            return dtype + ("" if self.shape is None else spell_shape(self.shape))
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


def unrefuted(spec: ValueSpec, inferred: ValueType | None) -> ValueSpec:
    """A declared type, without what inference contradicts.

    Exporters often declare the sizes of the one input that they traced, such as a batch of 1.
    """
    if spec.kind != "tensor" or not isinstance(inferred, TensorType):
        return spec
    dtype = spec.dtype if inferred.dtype is None else inferred.dtype
    if spec.shape is None or inferred.shape is None:
        return replace(spec, dtype=dtype)
    if len(spec.shape) != len(inferred.shape):
        return replace(spec, dtype=dtype, shape=None)
    pairs = zip(spec.shape, inferred.shape, strict=True)
    shape = tuple(None if isinstance(s, int) and _may_differ(dim, s) else s for s, dim in pairs)
    return replace(spec, dtype=dtype, shape=shape)


def _may_differ(dim: Dim, size: int) -> bool:
    """Whether inputs of some ordinary size give this dimension another size than the one stated."""
    if not dims.is_determined(dim):
        return False
    for trial in _TRIAL_SIZES:
        with suppress(ArithmeticError, ValueError):
            if dims.evaluate(dim, dict.fromkeys(dims.symbols_of(dim), trial)) != size:
                return True
    return False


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


def spell_shape(shape: tuple[int | str | None, ...]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
