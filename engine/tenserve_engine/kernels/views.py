"""Operators that read no elements, and so need not wait for the kernels that are queued."""

from functools import lru_cache

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.layout import Copier, Ints
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.kernels.workspace import current
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.ops.tensor.operands import along

_SHAPES_KEPT = 64


@kernel("Transpose", "Slice", "Split", "Expand", "Squeeze", "Unsqueeze", "Shape")
@kernel("Dimensions", domain=FUSED)
def view(request: Request) -> Kernel:
    inputs = request.node.inputs
    return Kernel(request.numpy_function, inputs, () if request.node.domain else inputs[1:])


@kernel("Gather")
def slice_at_index(request: Request) -> Kernel | None:
    index, axis, reference = request.constant(1), request["axis"], request.reference
    if index is None or index.ndim or index.dtype.kind != "i":
        return None
    position = int(index)

    def pick(x: Array) -> Array:
        if not -x.ndim <= axis < x.ndim or not -x.shape[axis] <= position < x.shape[axis]:
            return reference(x, index)
        return along(x, axis % x.ndim, position)

    return Kernel(pick, request.node.inputs[:1])


@kernel("Reshape", "Flatten")
def reshaping(request: Request) -> Kernel | None:
    if request.node.outputs[0].dtype != FLOAT32:
        return None
    copier, resolve, reference = Copier(request), request.numpy_function, request.reference

    @lru_cache(maxsize=_SHAPES_KEPT)
    def resolved(shape: Ints, *target: Ints) -> Ints:
        stand_in = np.ndarray(shape, np.uint8, bytes(1), strides=[0] * len(shape))
        result: Array = resolve(stand_in, *(np.array(sizes, np.int64) for sizes in target))
        return result.shape

    def reshape(x: Array, target: Array | None = None) -> Array:
        if target is not None and target.ndim != 1:
            return reference(x, target)
        shape = resolved(x.shape) if target is None else resolved(x.shape, tuple(target.tolist()))
        try:
            return x.reshape(shape, copy=False)
        except ValueError:
            return copier.dense(current.get(), x).reshape(shape)

    return Kernel(reshape, request.node.inputs, request.node.inputs[1:])
