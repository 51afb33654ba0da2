"""Operators that read no elements, and so need not wait for the kernels that are queued."""

from contextlib import suppress

import numpy as np

from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.tensor.operands import along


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
    copier, resolve = Copier(request), request.numpy_function

    def reshape(x: Array, *target: Array) -> Array:
        if not x.flags.c_contiguous:
            stand_in = np.ndarray(x.shape, np.uint8, bytes(1), strides=[0] * x.ndim)
            with suppress(ValueError):
                return x.reshape(resolve(stand_in, *target).shape, copy=False)
            x = copier.dense(current.get(), x)
        view: Array = resolve(x, *target)
        return view

    return Kernel(reshape, request.node.inputs, request.node.inputs[1:])
