"""Operators that usually make a view, and then need not wait for the kernels that are queued."""

from contextlib import suppress

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import VIEW, Kernel
from tenserve_engine.kernels.elementwise.copies import copier_for
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.tensor.operands import along


@kernel("Gather", float32=())
def slice_at_index(site: KernelSite) -> Kernel | Decline:
    index, axis, fallback = site.constant(1), site["axis"], site.fallback
    if index is None or index.ndim or index.dtype.kind != "i":
        return Decline("the index is not one constant number")
    position = int(index)

    def pick(launcher: Launcher, x: Array) -> Array:
        if not -x.ndim <= axis < x.ndim or not -x.shape[axis] <= position < x.shape[axis]:
            return fallback(launcher, "the axis or the index is out of range", x, index)
        return along(x, axis % x.ndim, position)

    return Kernel(pick, site.node.inputs[:1], name=VIEW)


@kernel("Reshape", "Flatten", float32=())
def reshape(site: KernelSite) -> Kernel | Decline:
    copier, resolve = copier_for(site, site.node.operands[:1]), site.numpy_function
    if isinstance(copier, Decline):
        return copier

    def view_or_copy(launcher: Launcher, x: Array, *target: Array) -> Array:
        if not x.flags.c_contiguous:
            stand_in = np.ndarray(x.shape, np.uint8, bytes(1), strides=[0] * x.ndim)
            with suppress(ValueError):
                return x.reshape(resolve(stand_in, *target).shape, copy=False)
            x = copier.dense(launcher, x)
        view: Array = resolve(x, *target)
        return view

    return Kernel(view_or_copy, site.node.inputs, site.node.inputs[1:])
