"""The transforms that follow a model's raw scores.

The standard only names them, so they are what ONNX Runtime does, which converters write for.
"""

import math
from collections.abc import Callable

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.nn.softmax import softmax_rows

Transform = Callable[[Array], Array]

_WINITZKI = 0.147
_FEW_CLASSES = 8
_NEGLIGIBLE = 1e-7


def unchanged(scores: Array) -> Array:
    return scores


def logistic(scores: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-scores))
    return result


def _softmax(scores: Array) -> Array:
    """In float64, so that the quicker way for one short row rounds to the same float32."""
    if len(scores) > 1 or not 0 < scores.size <= _FEW_CLASSES:
        return softmax_rows(scores.astype(np.float64)).astype(scores.dtype)
    [row] = scores.tolist()
    largest = max(row)
    weights = [math.exp(score - largest) for score in row]
    total = sum(weights)
    return np.array([[weight / total for weight in weights]], scores.dtype)


def _softmax_of_nonzero(scores: Array) -> Array:
    return _softmax(np.where(np.abs(scores) <= _NEGLIGIBLE, -np.inf, scores))


def probit(scores: Array) -> Array:
    """With Winitzki's approximation of the inverse error function."""
    centred = 2 * scores.astype(np.float64) - 1
    log = np.log1p(-centred * centred)
    middle = 2 / (np.pi * _WINITZKI) + log / 2
    squared = np.sqrt(middle * middle - log / _WINITZKI) - middle
    result: Array = np.copysign(np.sqrt(2 * squared), centred).astype(scores.dtype)
    return result


TRANSFORMS: dict[str, Transform] = {
    "NONE": unchanged,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": probit,
}
"""In the order in which TreeEnsemble numbers them."""


def transform_named(name: str, columns: int) -> Transform:
    """PROBIT is the only transform that applies to a lone score."""
    if name not in TRANSFORMS:
        raise OperatorError(f"post_transform must be one of {', '.join(TRANSFORMS)}, not {name!r}")
    return TRANSFORMS[name] if columns > 1 or name == "PROBIT" else unchanged


def both_classes(score: Array, transform: Transform, *, is_probability: bool) -> Array:
    """Two columns from a binary classifier's one, which scores the second class."""
    other = 1 - score if is_probability and transform is not logistic else -score
    scores = np.concatenate([other, score], 1)
    return transform(scores) if transform in (logistic, probit) else scores
