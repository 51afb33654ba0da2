"""Rows of features, and class labels."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, DType, dtypes
from tenserve_engine.ops.site import Site


def numbers(x: Array) -> Array:
    if x.dtype.hasobject:
        raise OperatorError("the input must be numbers, not text")
    return x


def feature_rows(x: Array, width: int | None = None) -> Array:
    """The input as a matrix with a row for each sample. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise OperatorError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
    if width is not None and x.shape[-1] != width:
        raise OperatorError(f"each row must have {width} features, not {x.shape[-1]}")
    return numbers(x) if x.ndim == 2 else numbers(x)[None]


def row_count(site: Site) -> Dim:
    return 1 if site.rank(0) == 1 else site.shape(0)[0]


def by_row(site: Site, position: int, axis: int) -> int | None:
    """Each row of a matrix gives one row of each output."""
    return 0 if axis == 0 and site.rank(position) == 2 else None


def matrix(name: str, values: tuple[float, ...], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise OperatorError(f"the {len(values)} numbers of {name} do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def labels_of(integers: tuple[int, ...], strings: tuple[str, ...]) -> Array:
    if bool(integers) == bool(strings):
        raise OperatorError("it needs labels, either as integers or as strings")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def label_dtype(site: Site) -> DType:
    return dtypes.STRING if site["classlabels_strings"] else dtypes.INT64


def classifier_dtypes(site: Site) -> list[DType | None]:
    return [label_dtype(site), dtypes.FLOAT32]
