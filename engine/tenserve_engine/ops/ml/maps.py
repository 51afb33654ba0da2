"""Between maps and tensors. A map is a dict."""

import itertools
from typing import Any, Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, MapType, SequenceType, TensorType, ValueType, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.ml.common import by_row, feature_rows, label_dtype, labels_of
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.site import Site, Unknown

_ENTRY_BYTES = 64
_CASTS: dict[str, DType] = {
    "TO_FLOAT": dtypes.FLOAT32,
    "TO_INT64": dtypes.INT64,
    "TO_STRING": dtypes.STRING,
}


def _zipped_type(site: Site) -> list[ValueType]:
    return [SequenceType(MapType(label_dtype(site), TensorType(dtypes.FLOAT32, ())))]


@op("ZipMap", domain=ML, types=_zipped_type, rows=by_row)
class ZipMap:
    def __init__(
        self, *, classlabels_int64s: tuple[int, ...] = (), classlabels_strings: tuple[str, ...] = ()
    ) -> None:
        self._labels = labels_of(classlabels_int64s, classlabels_strings).tolist()

    def __call__(self, x: Array, /) -> list[dict[Any, float]]:
        labels = self._labels
        if x.shape != (1, len(labels)) or x.dtype.hasobject:
            reserve(x.size * _ENTRY_BYTES)
            x = feature_rows(x, len(labels))
        return list(map(dict, map(zip, itertools.repeat(labels), x.tolist())))


def _entries(x: Any) -> dict[Any, Any]:
    if not isinstance(x, dict):
        raise OperatorError("the input must be a map")
    return x


def _values_of(entries: dict[Any, Any]) -> Array:
    values = np.array(list(entries.values()) or np.empty(0, np.float32))
    return values.astype(object).ravel() if values.dtype.kind == "U" else values.ravel()


def _vectorized_dtype(site: Site) -> DType:
    """An empty map has no values to take a type from, and gives float32."""
    match site.value(0).type:
        case MapType(_, TensorType(dtype)) if dtype == dtypes.FLOAT32:
            return dtypes.FLOAT32
    raise Unknown


@op(
    "DictVectorizer",
    domain=ML,
    shape=lambda site: (1, len(site["string_vocabulary"] or site["int64_vocabulary"])),
    dtype=_vectorized_dtype,
)
class DictVectorizer:
    def __init__(
        self, *, int64_vocabulary: tuple[int, ...] = (), string_vocabulary: tuple[str, ...] = ()
    ) -> None:
        self._vocabulary = labels_of(int64_vocabulary, string_vocabulary).tolist()

    def __call__(self, x: dict[Any, Any], /) -> Array:
        values = _values_of(_entries(x))
        positions = dict(zip(x, itertools.count()))
        found = np.array(list(map(positions.get, self._vocabulary, itertools.repeat(-1))))
        absent = np.array("" if values.dtype == dtypes.STRING else 0, values.dtype)
        return np.append(values, absent).take(found)[None]


def _cast_shape(site: Site) -> PartialShape:
    return 1, site["max_map"] if site["map_form"] == "SPARSE" else None


@op("CastMap", domain=ML, shape=_cast_shape, dtype=lambda site: _CASTS[site["cast_to"]])
def cast_map(
    x: dict[int, Any],
    /,
    *,
    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Array:
    keys, values = np.array(list(_entries(x)), np.int64), _values_of(x)
    if cast_to == "TO_STRING" and values.dtype != dtypes.STRING:
        values = np.array([f"{value:f}" for value in values.tolist()], object)
    values = values.astype(_CASTS[cast_to])
    if map_form == "DENSE":
        return values[keys.argsort()][None]
    if (keys < 0).any():
        raise OperatorError(f"key {keys.min()} is negative, so it is not a position")
    y = np.full((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, values.dtype)
    y[0, keys[keys < max_map]] = values[keys < max_map]
    return y
