"""Work on large arrays in any memory order.

numpy starts a loop for each run of adjacent elements, which is slow where runs are as short as the
channels of a channels-last image. These functions arrange for long ones.
"""

from functools import reduce
from typing import Any

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.tensor.operands import along

_LARGE = 4096
_FEW_SLICES = 8
_SHORT_RUN = 32


def is_channels_last(x: Array) -> bool:
    """Whether `x` is a large image whose channels, the second axis, lie together in memory."""
    return x.size > _LARGE and x.ndim > 2 and x.shape[1] > 1 and x.strides[1] == x.itemsize


def without_repeats(x: Array) -> Array:
    """A view of `x` that undoes any broadcasting."""
    return along(x, 0, *(slice(None if step else 1) for step in x.strides))


def with_long_runs(x: Array, axis: int) -> Array:
    """`x`, or if this axis is a short run, a copy that has it outermost in memory."""
    if x.size <= _LARGE or not 1 < x.shape[axis] <= _SHORT_RUN or x.strides[axis] != x.itemsize:
        return x
    order = sorted(range(x.ndim), key=lambda other: (other != axis, -abs(x.strides[other])))
    return x.transpose(order).copy().transpose(np.argsort(order))


def reduce_axes(
    ufunc: np.ufunc, x: Array, axes: tuple[int, ...], keepdims: bool, **initial: Any
) -> Any:
    """As `ufunc.reduce`, over axes that are not negative, and keeping the type of `x`."""
    if x.size <= _LARGE or not axes:
        return ufunc.reduce(x, axes, x.dtype, keepdims=keepdims, **initial)
    long = [axis for axis in axes if x.shape[axis] > 1]
    innermost = min(abs(step) for step, size in zip(x.strides, x.shape, strict=True) if size > 1)
    if len(long) > 1 and any(abs(x.strides[axis]) == innermost for axis in long):
        return ufunc.reduce(x, axes, x.dtype, keepdims=keepdims)
    # An axis at a time also keeps each chain of additions short, and so its rounding error.
    for axis in sorted(long, key=lambda axis: -abs(x.strides[axis])):
        if x.shape[axis] <= _FEW_SLICES:
            x = reduce(ufunc, (along(x, axis, slice(i, i + 1)) for i in range(x.shape[axis])))
        else:
            x = ufunc.reduce(with_long_runs(x, axis), axis, x.dtype, keepdims=True)
    return x if keepdims else x.squeeze(axes)
