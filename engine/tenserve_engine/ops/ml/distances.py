"""CDist, which skl2onnx writes for nearest neighbours and Gaussian processes when asked to."""

from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype


def squared_distances(a: Array, b: Array) -> Array:
    """Between each row of `a` and each of `b`, in float64: large squares are subtracted."""
    a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    distances: Array = a @ b.T
    distances *= -2
    distances += np.einsum("ij,ij->i", a, a)[:, None]
    distances += np.einsum("ij,ij->i", b, b)
    return distances.clip(0, None, distances)


@op(
    "CDist",
    domain=MICROSOFT,
    shape=lambda site: (site.shape(0)[0], site.shape(1)[0]),
    dtype=input_dtype,
    rows=lambda site, position, axis: position if axis == 0 else None,
)
def cdist(
    a: Array, b: Array, /, *, metric: Literal["euclidean", "sqeuclidean"] = "sqeuclidean"
) -> Array:
    if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
        raise OperatorError(
            f"it needs two matrices of equal width, not {list(a.shape)} and {list(b.shape)}"
        )
    reserve(len(a) * len(b) * 8)
    distances = squared_distances(a, b)
    return (np.sqrt(distances) if metric == "euclidean" else distances).astype(a.dtype)
