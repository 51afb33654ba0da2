"""Winograd's minimal filtering for 3×3 kernels, as Cook-Toom matrices.

A tile is `finish @ ((weights @ kernel @ weights.T) * (start @ patch @ start.T)) @ finish.T`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array

# By the side of the output tile. These round several times less than the usual 0, ±1, ±2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    start: Array
    weights: Array
    finish: Array


@cache
def transforms(side: int) -> Transforms:
    """The matrices for the points in `_POINTS` and the point at infinity."""
    points = np.array(_POINTS[side])
    others = [np.delete(points, index) for index in range(len(points))]
    start = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    weights = np.vander(points, 3, increasing=True) / np.array(divisors)[:, None]
    finish = np.vstack([np.vander(points, side, increasing=True), np.eye(side)[-1]]).T
    return Transforms(np.array(start), np.vstack([weights, [0, 0, 1]]), finish)
