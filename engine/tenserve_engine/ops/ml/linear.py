"""Linear models."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops.ml.common import (
    by_row,
    classifier_dtypes,
    feature_rows,
    labels_of,
    matrix,
    row_count,
)
from tenserve_engine.ops.ml.scores import both_classes, transform_named
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.site import Site


class Affine:
    """The scores of a linear model."""

    def __init__(
        self, coefficients: tuple[float, ...], intercepts: tuple[float, ...], columns: int
    ) -> None:
        self._weights = matrix("coefficients", coefficients, columns).T
        self._row_shape = self._weights.shape[:1]
        if len(intercepts) not in (0, columns):
            raise OperatorError(f"there are {len(intercepts)} intercepts for {columns} scores")
        self._bias = np.array([intercepts or (0,)], np.float32)

    def of(self, x: Array) -> Array:
        if x.dtype is not FLOAT32 or x.shape[1:] != self._row_shape:
            x = feature_rows(x, len(self._weights)).astype(FLOAT32, copy=False)
        scores: Array = x.dot(self._weights)
        scores += self._bias
        return scores


@op("LinearRegressor", domain=ML, shape=lambda s: (row_count(s), s["targets"]), rows=by_row)
class LinearRegressor:
    def __init__(
        self,
        *,
        coefficients: tuple[float, ...] = (),
        intercepts: tuple[float, ...] = (),
        post_transform: str = "NONE",
        targets: int = 1,
    ) -> None:
        self._scores = Affine(coefficients, intercepts, targets)
        self._transform = transform_named(post_transform, targets)

    def __call__(self, x: Array, /) -> Array:
        return self._transform(self._scores.of(x))


def _classifier_shapes(site: Site) -> list[PartialShape | None]:
    classes = len(site["classlabels_strings"] or site["classlabels_ints"])
    return [(row_count(site),), (row_count(site), classes)]


@op("LinearClassifier", domain=ML, shape=_classifier_shapes, dtype=classifier_dtypes, rows=by_row)
class LinearClassifier:
    """`multi_class` records how the model was fitted, and changes nothing."""

    def __init__(
        self,
        *,
        classlabels_ints: tuple[int, ...] = (),
        classlabels_strings: tuple[str, ...] = (),
        coefficients: tuple[float, ...],
        intercepts: tuple[float, ...] = (),
        multi_class: int = 0,
        post_transform: str = "NONE",
    ) -> None:
        self._labels = labels_of(classlabels_ints, classlabels_strings)
        self._has_one_score = len(self._labels) == 2 and len(intercepts) == 1
        columns = len(self._labels) - self._has_one_score
        self._scores = Affine(coefficients, intercepts, columns)
        self._transform = transform_named(post_transform, len(self._labels))

    def __call__(self, x: Array, /) -> tuple[Array, Array]:
        scores = self._scores.of(x)
        if self._has_one_score:
            labels = self._labels.take(scores[:, 0] > 0)
            return labels, both_classes(scores, self._transform, is_probability=True)
        return self._labels.take(scores.argmax(1)), self._transform(scores)
