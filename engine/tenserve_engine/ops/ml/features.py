"""Scaling, filling, picking and joining columns of features."""

import math
from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dims
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.batch_rules import all_but_last
from tenserve_engine.ops.ml.common import feature_rows, numbers, row_count
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site


def _check_per_feature(name: str, values: Array, x: Array) -> None:
    if x.ndim == 0 or values.size not in (1, x.shape[-1]):
        raise OperatorError(
            f"{name} is for {values.size} features, but the input has shape {list(x.shape)}"
        )


@op("Scaler", domain=ML, shape=like_input, rows=all_but_last)
class Scaler:
    def __init__(self, *, offset: tuple[float, ...] = (), scale: tuple[float, ...] = ()) -> None:
        if not offset and not scale:
            raise OperatorError("it has neither an offset nor a scale")
        self._offset = np.array([offset or (0,)], FLOAT32)
        self._scale = np.array([scale or (1,)], FLOAT32)

    def __call__(self, x: Array, /) -> Array:
        offset, scale = self._offset, self._scale
        # One float32 sample needs no checks, and numpy need not broadcast it.
        is_one_sample = x.dtype is FLOAT32 and x.shape == offset.shape == scale.shape
        if not is_one_sample:
            _check_per_feature("offset", offset, numbers(x))
            _check_per_feature("scale", scale, x)
            offset, scale = offset[0], scale[0]
        y: Array = x - offset
        y *= scale
        return y if y.dtype is FLOAT32 else y.astype(FLOAT32)


@op("Imputer", domain=ML, shape=like_input, rows=all_but_last)
class Imputer:
    def __init__(
        self,
        *,
        imputed_value_floats: tuple[float, ...] = (),
        imputed_value_int64s: tuple[int, ...] = (),
        replaced_value_float: float = 0.0,
        replaced_value_int64: int = 0,
    ) -> None:
        if bool(imputed_value_floats) == bool(imputed_value_int64s):
            raise OperatorError("it needs either imputed_value_floats or imputed_value_int64s")
        self._fill = np.array(imputed_value_floats or imputed_value_int64s)
        self._float32_fill = self._fill.astype(FLOAT32) if imputed_value_floats else None
        self._missing = replaced_value_float if imputed_value_floats else replaced_value_int64

    def __call__(self, x: Array, /) -> Array:
        fill = self._float32_fill
        if fill is None or x.dtype is not FLOAT32 or x.shape[-1:] != fill.shape:
            _check_per_feature("the imputed value", self._fill, x)
            if x.dtype.kind != self._fill.dtype.kind:
                raise OperatorError(f"its imputed values are of another kind than {x.dtype} input")
            fill = self._fill.astype(x.dtype)
        y = x.copy()
        # `putmask` repeats the values along the rows, and starts far sooner than `where`.
        np.putmask(y, np.isnan(x) if math.isnan(self._missing) else x == self._missing, fill)
        return y


@op("Normalizer", domain=ML, shape=like_input, rows=all_but_last)
def normalizer(x: Array, /, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Array:
    features = feature_rows(x).astype(FLOAT32, copy=False)
    if norm == "MAX":
        divisor = np.fmax.reduce(features, 1, keepdims=True, initial=-np.inf)
    elif norm == "L1":
        divisor = np.add.reduce(np.abs(features), 1, keepdims=True)
    else:
        divisor = np.sqrt(np.add.reduce(np.square(features), 1, keepdims=True))
    if np.count_nonzero(divisor) < len(divisor):
        divisor[divisor == 0] = 1
    y: Array = features / divisor
    return y if x.ndim == 2 else y[0]


@op("Binarizer", domain=ML, shape=like_input, rows=batch_rules.broadcasting)
def binarizer(x: Array, /, *, threshold: float = 0.0) -> Array:
    if np.isnan(numbers(x)).any():
        raise OperatorError("the input holds NaN, which is on neither side of the threshold")
    return (x > threshold).astype(x.dtype)


def _extracted_shape(site: Site) -> PartialShape:
    return (*(site.shape(0)[:-1] or (1,)), dims.product(site.shape(1)))


def _extracted_rows(site: Site, position: int, axis: int) -> int | None:
    if position == 0:
        return all_but_last(site, position, axis)
    # This is how classifiers look up a label for each row.
    alone = all(size == 1 for other, size in enumerate(site.shape(1)) if other != axis)
    return len(site.output_shape()) - 1 if alone else None


@op("ArrayFeatureExtractor", domain=ML, shape=_extracted_shape, rows=_extracted_rows)
def array_feature_extractor(x: Array, indices: Array, /) -> Array:
    if x.ndim == 0 or indices.dtype.kind not in "iu":
        raise OperatorError("it needs a tensor with at least one axis, and integer indices")
    indices, size = indices.ravel(), x.shape[-1]
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise OperatorError(f"index {outside[0]} is outside the last axis, of size {size}")
    return (x if x.ndim > 1 else x[None]).take(indices, -1)


def _joined_rows(site: Site, position: int, axis: int) -> int | None:
    return 0 if axis == 0 and all(site.rank(other) > 1 for other in site.given) else None


@op(
    "FeatureVectorizer",
    domain=ML,
    shape=lambda site: (row_count(site), sum(site["inputdimensions"])),
    rows=_joined_rows,
)
def feature_vectorizer(*inputs: Array, inputdimensions: tuple[int, ...] = ()) -> Array:
    """Each input is cut, or padded with zeros, to its stated width."""
    if len(inputdimensions) != len(inputs) or min(inputdimensions) < 0:
        raise OperatorError(f"inputdimensions must be {len(inputs)} widths, not {inputdimensions}")
    blocks = [np.atleast_2d(numbers(x)) for x in inputs]
    if any(len(block) != len(blocks[0]) for block in blocks):
        raise OperatorError(f"the inputs differ in their rows: {list(map(len, blocks))}")
    y, start = np.zeros((len(blocks[0]), sum(inputdimensions)), np.float32), 0
    for block, width in zip(blocks, inputdimensions, strict=True):
        kept = block.reshape(len(block), math.prod(block.shape[1:]))[:, :width]
        y[:, start : start + kept.shape[1]] = kept
        start += width
    return y
