"""Encoding categories."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dtypes
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.ml.common import labels_of
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site

_LIST_TYPES: dict[str, DType] = {
    "floats": dtypes.FLOAT32,
    "int64s": dtypes.INT64,
    "strings": dtypes.STRING,
}


class _Positions:
    """Finds elements among keys: the position of the last equal key, or -1. NaN equals NaN."""

    def __init__(self, keys: Array) -> None:
        self._dtype = keys.dtype
        if keys.dtype == dtypes.STRING:
            self._by_text = dict(zip(keys.tolist(), itertools.count()))
        else:
            self._order = keys.argsort(kind="stable")
            self._sorted = keys[self._order]

    def __call__(self, x: Array) -> Array:
        if x.dtype.kind != self._dtype.kind:
            given, wanted = map(dtypes.name_of, (x.dtype, self._dtype))
            raise OperatorError(f"the input is {given}, but its keys are {wanted}")
        flat = x.ravel()
        if x.dtype == dtypes.STRING:
            found = map(self._by_text.get, flat.tolist(), itertools.repeat(-1))
            return np.fromiter(found, np.int64, x.size)
        nearest = self._sorted.searchsorted(flat, "right") - 1
        keys = self._sorted[nearest]
        equal = (keys == flat) | ((keys != keys) & (flat != flat))
        return np.where(equal, self._order[nearest], -1)


class _Table:
    def __init__(self, keys: Array, values: Array, default: Any) -> None:
        if keys.ndim != 1 or keys.shape != values.shape or not keys.size:
            raise OperatorError(f"it has {keys.size} keys and {values.size} values")
        self._positions = _Positions(keys)
        self._values = np.append(values, np.array(default, values.dtype))

    def __call__(self, x: Array, /) -> Array:
        return self._values.take(self._positions(x)).reshape(x.shape)


def _opposite_dtype(site: Site) -> DType:
    return dtypes.INT64 if site.dtype(0) == dtypes.STRING else dtypes.STRING


@op(
    "CategoryMapper",
    domain=ML,
    shape=like_input,
    dtype=_opposite_dtype,
    rows=batch_rules.broadcasting,
)
class CategoryMapper:
    def __init__(
        self,
        *,
        cats_int64s: tuple[int, ...] = (),
        cats_strings: tuple[str, ...] = (),
        default_int64: int = -1,
        default_string: str = "_Unused",
    ) -> None:
        integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
        self._to_integer = _Table(strings, integers, default_int64)
        self._to_string = _Table(integers, strings, default_string)

    def __call__(self, x: Array, /) -> Array:
        return self._to_integer(x) if x.dtype == dtypes.STRING else self._to_string(x)


@op(
    "LabelEncoder",
    domain=ML,
    until=1,
    shape=like_input,
    dtype=_opposite_dtype,
    rows=batch_rules.broadcasting,
)
class ClassNumbers(CategoryMapper):
    """In opset 1 a label's integer is its position in the list."""

    def __init__(
        self,
        *,
        classes_strings: tuple[str, ...] = (),
        default_int64: int = -1,
        default_string: str = "_Unused",
    ) -> None:
        super().__init__(
            cats_int64s=tuple(range(len(classes_strings))),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )


def _one_form(prefix: str, forms: Mapping[str, Any]) -> Array:
    given = {form: values for form, values in forms.items() if values is not None}
    if len(given) != 1:
        raise OperatorError(f"it needs exactly one of the {prefix}_* attributes")
    ((form, values),) = given.items()
    return np.array(values, _LIST_TYPES.get(form))


def _encoded_dtype(site: Site) -> DType:
    forms = {form: site[f"values_{form}"] for form in (*_LIST_TYPES, "tensor")}
    return _one_form("values", forms).dtype


@op(
    "LabelEncoder",
    domain=ML,
    since=2,
    shape=like_input,
    dtype=_encoded_dtype,
    rows=batch_rules.broadcasting,
)
class LabelEncoder(_Table):
    def __init__(
        self,
        *,
        default_float: float = -0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        default_tensor: Array | None = None,
        keys_floats: tuple[float, ...] | None = None,
        keys_int64s: tuple[int, ...] | None = None,
        keys_strings: tuple[str, ...] | None = None,
        keys_tensor: Array | None = None,
        values_floats: tuple[float, ...] | None = None,
        values_int64s: tuple[int, ...] | None = None,
        values_strings: tuple[str, ...] | None = None,
        values_tensor: Array | None = None,
    ) -> None:
        forms = (*_LIST_TYPES, "tensor")
        key_forms = keys_floats, keys_int64s, keys_strings, keys_tensor
        value_forms = values_floats, values_int64s, values_strings, values_tensor
        keys = _one_form("keys", dict(zip(forms, key_forms, strict=True)))
        values = _one_form("values", dict(zip(forms, value_forms, strict=True)))
        default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
        if default_tensor is not None:
            if default_tensor.size != 1 or default_tensor.dtype != values.dtype:
                raise OperatorError(f"default_tensor must be one {dtypes.name_of(values.dtype)}")
            default = default_tensor.item()
        super().__init__(keys, values, default)


def _one_hot_shape(site: Site) -> PartialShape:
    return (*site.shape(0), len(site["cats_strings"] or site["cats_int64s"]))


@op("OneHotEncoder", domain=ML, shape=_one_hot_shape, rows=lambda site, position, axis: axis)
class OneHotEncoder:
    def __init__(
        self,
        *,
        cats_int64s: tuple[int, ...] = (),
        cats_strings: tuple[str, ...] = (),
        zeros: int = 1,
    ) -> None:
        categories = labels_of(cats_int64s, cats_strings)
        self._positions, self._width = _Positions(categories), len(categories)
        self._allows_unknown = zeros

    def __call__(self, x: Array, /) -> Array:
        if x.dtype.kind == "f":
            # What NaN or a huge number becomes as an integer depends on the CPU.
            positions = np.where(np.abs(x.ravel()) < 2**63, self._positions(x.astype(np.int64)), -1)
        else:
            positions = self._positions(x)
        known = np.flatnonzero(positions >= 0)
        if len(known) < x.size and not self._allows_unknown:
            raise OperatorError(f"{x.item(positions.argmin())!r} is not one of its categories")
        y = np.zeros((x.size, self._width), np.float32)
        y[known, positions[known]] = 1
        return y.reshape(*x.shape, self._width)
