"""Support vector machines, in libsvm's layout."""

from collections.abc import Callable

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.budget import interruptible, reserve
from tenserve_engine.ops.ml.common import (
    by_row,
    classifier_dtypes,
    feature_rows,
    labels_of,
    matrix,
    row_count,
)
from tenserve_engine.ops.ml.distances import squared_distances
from tenserve_engine.ops.ml.linear import Affine
from tenserve_engine.ops.ml.scores import both_classes, logistic, transform_named, unchanged
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.site import Site

_BLOCK_ELEMENTS = 1 << 18
_SMALLEST_PROBABILITY = 1e-7
_MAX_COUPLING_ROUNDS = 100


class _Kernel:
    """Compares rows with the support vectors, in float64."""

    def __init__(self, kind: str, parameters: tuple[float, ...], vectors: Array) -> None:
        if kind not in ("LINEAR", "POLY", "RBF", "SIGMOID"):
            raise OperatorError(f"kernel_type must be LINEAR, POLY, RBF or SIGMOID, not {kind!r}")
        if len(parameters) not in (0, 3):
            raise OperatorError(f"kernel_params must be gamma, coef0 and degree, not {parameters}")
        self._kind = kind
        self._gamma, self._offset, self._degree = map(float, parameters or (0, 0, 0))
        self._vectors = vectors.astype(np.float64)

    def reduced(self, x: Array, reduce: Callable[[Array], Array]) -> Array:
        """`reduce` of the kernel matrix, which is made a block of rows at a time."""
        count, features = self._vectors.shape
        rows, step = feature_rows(x, features), max(1, _BLOCK_ELEMENTS // count)
        starts = range(0, max(len(rows), 1), step)
        return np.concatenate(
            [reduce(self._matrix(rows[i : i + step])) for i in interruptible(starts)]
        )

    def _matrix(self, rows: Array) -> Array:
        if self._kind == "RBF":
            return np.exp(-self._gamma * squared_distances(rows, self._vectors))
        kernel: Array = rows @ self._vectors.T
        if self._kind == "POLY":
            kernel = (self._gamma * kernel + self._offset) ** self._degree
        elif self._kind == "SIGMOID":
            kernel = np.tanh(self._gamma * kernel + self._offset)
        return kernel


@op("SVMRegressor", domain=ML, shape=lambda site: (row_count(site), 1), rows=by_row)
class SVMRegressor:
    def __init__(
        self,
        *,
        coefficients: tuple[float, ...] = (),
        kernel_params: tuple[float, ...] = (),
        kernel_type: str = "LINEAR",
        n_supports: int = 0,
        one_class: int = 0,
        post_transform: str = "NONE",
        rho: tuple[float, ...] = (),
        support_vectors: tuple[float, ...] = (),
    ) -> None:
        if not rho:
            raise OperatorError("it needs rho")
        self._weights = matrix("coefficients", coefficients, 1).T
        if n_supports:
            _check_count("coefficients", coefficients, n_supports)
            vectors = matrix("support_vectors", support_vectors, n_supports)
        else:
            kernel_type, vectors, self._weights = "LINEAR", self._weights.T, np.ones((1, 1))
        self._kernel = _Kernel(kernel_type, kernel_params, vectors)
        self._rho, self._one_class = rho[0], one_class
        self._transform = transform_named(post_transform, 1)

    def __call__(self, x: Array, /) -> Array:
        scores = self._kernel.reduced(x, lambda kernel: kernel @ self._weights) + self._rho
        if self._one_class:
            scores = np.where(scores > 0, 1, -1)
        return self._transform(scores.astype(np.float32))


def _classifier_shapes(site: Site) -> list[PartialShape | None]:
    classes = len(site["classlabels_strings"] or site["classlabels_ints"])
    by_pair = any(site["vectors_per_class"]) and not site["prob_a"] and classes > 2
    columns = classes * (classes - 1) // 2 if by_pair else classes
    return [(row_count(site),), (row_count(site), columns)]


@op("SVMClassifier", domain=ML, shape=_classifier_shapes, dtype=classifier_dtypes, rows=by_row)
class SVMClassifier:
    """Each pair of classes votes. Scores are the pairs' own, or probabilities if calibrated."""

    def __init__(
        self,
        *,
        classlabels_ints: tuple[int, ...] = (),
        classlabels_strings: tuple[str, ...] = (),
        coefficients: tuple[float, ...] = (),
        kernel_params: tuple[float, ...] = (),
        kernel_type: str = "LINEAR",
        post_transform: str = "NONE",
        prob_a: tuple[float, ...] = (),
        prob_b: tuple[float, ...] = (),
        rho: tuple[float, ...] = (),
        support_vectors: tuple[float, ...] = (),
        vectors_per_class: tuple[int, ...] = (),
    ) -> None:
        self._labels = labels_of(classlabels_ints, classlabels_strings)
        classes, count = len(self._labels), sum(vectors_per_class)
        self._transform = transform_named(post_transform, classes)
        self._linear = None
        if not any(vectors_per_class):
            self._linear = Affine(coefficients, rho[:1] * classes, classes)
            return
        if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
            raise OperatorError(f"vectors_per_class must be {classes} counts")
        pairs = classes * (classes - 1) // 2
        _check_count("rho", rho, pairs)
        _check_count("coefficients", coefficients, (classes - 1) * count)
        for name, values in {"prob_a": prob_a, "prob_b": prob_b}.items():
            _check_count(name, values, pairs if prob_a else 0)
        vectors = matrix("support_vectors", support_vectors, count)
        self._kernel = _Kernel(kernel_type, kernel_params, vectors)
        self._bounds = np.cumsum(vectors_per_class)[:-1]
        weights = matrix("coefficients", coefficients, classes - 1).T.astype(np.float64)
        self._weights = np.split(weights, self._bounds)
        self._first, self._second = np.triu_indices(classes, 1)
        self._rho, self._slopes, self._offsets = map(np.array, (rho, prob_a, prob_b))

    def __call__(self, x: Array, /) -> tuple[Array, Array]:
        if self._linear is not None:
            scores = self._linear.of(x)
            return self._labels.take(scores.argmax(1)), self._transform(scores)
        classes, count = len(self._labels), len(feature_rows(x))
        reserve(count * classes * classes * 32)
        margins = self._kernel.reduced(x, self._margins)
        winners = np.where(margins > 0, self._first, self._second)
        winners += classes * np.arange(count)[:, None]
        votes = np.bincount(winners.ravel(), minlength=count * classes).reshape(count, classes)
        labels = self._labels.take(votes.argmax(1))
        if self._slopes.size:
            return labels, self._transform(self._probabilities(margins).astype(np.float32))
        scores = margins.astype(np.float32)
        if classes > 2:
            return labels, self._transform(scores)
        is_raw = self._transform is unchanged
        return labels, both_classes(scores, self._transform, is_probability=not is_raw)

    def _margins(self, kernel: Array) -> Array:
        """Each class's vectors have one coefficient for each of the other classes."""
        blocks = zip(np.split(kernel, self._bounds, 1), self._weights, strict=True)
        sums = np.stack([block @ weights for block, weights in blocks], 1)
        first, second = self._first, self._second
        margins: Array = sums[:, first, second - 1] + sums[:, second, first] + self._rho
        return margins

    def _probabilities(self, margins: Array) -> Array:
        wins = logistic(-(margins * self._slopes + self._offsets))
        wins = wins.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        classes = len(self._labels)
        pairwise = np.zeros((len(margins), classes, classes))
        pairwise[:, self._first, self._second] = wins
        pairwise[:, self._second, self._first] = 1 - wins
        return _coupled(pairwise)


def _coupled(pairwise: Array) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    Each row stops at libsvm's own tolerance, which is loose enough to show in the answer.
    """
    count, classes, _ = pairwise.shape
    q = -pairwise * pairwise.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = np.square(pairwise).sum(1)
    result = np.full((count, classes), 1 / classes)
    unsettled, p = np.arange(count), result
    for _ in interruptible(range(_MAX_COUPLING_ROUNDS)):
        gradient = np.einsum("nij,nj->ni", q, p)
        error = np.abs(gradient - (p * gradient).sum(1, keepdims=True)).max(1)
        going = error >= 0.005 / classes
        if not going.any():
            break
        unsettled, q, p, gradient = unsettled[going], q[going], p[going], gradient[going]
        for i in range(classes):
            step = (((p * gradient).sum(1) - gradient[:, i]) / q[:, i, i])[:, None]
            p[:, i] += step[:, 0]
            p, gradient = p / (1 + step), (gradient + step * q[:, i]) / (1 + step)
        result[unsettled] = p
    result[np.isnan(pairwise).any((1, 2))] = np.nan
    return result


def _check_count(name: str, values: tuple[float, ...], count: int) -> None:
    if len(values) != count:
        raise OperatorError(f"{name} must have {count} numbers, not {len(values)}")
