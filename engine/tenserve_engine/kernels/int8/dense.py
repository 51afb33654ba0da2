"""The kernel for dense layers of 8-bit operands. Each row may have a grid of its own."""

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import UINT8
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.packing import Filters
from tenserve_engine.kernels.int8.products import (
    FLOAT_INPUTS,
    Product,
    ProductCall,
    Weights,
    packed_weights,
)
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.fused.products import check_depth
from tenserve_engine.ops.fused.quantized import SCALE
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.ops.tensor.operands import require_broadcast_to


@kernel("IntegerLinear", domain=FUSED, float32=FLOAT_INPUTS)
@kernel("QuantizedLinear", domain=FUSED, float32=[SCALE])
def dense(site: KernelSite) -> Kernel | Decline:
    return _Dense.offer(site)


class _Dense(Product):
    name = "dense"

    def _prepare(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> Weights:
        self._columns, *_, self._depth = filters.levels.shape
        self._byte_copier = Copier(site, UINT8)
        return packed_weights(site, microkernel, filters)

    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        check_depth(x, self._depth)
        out = launcher.empty((*x.shape[:-1], self._columns), self._out_type)
        return out, out

    def _channels_last(self, x: Array) -> Array:
        return x

    def _run(self, call: ProductCall) -> None:
        has_row_grids = call.x_zero.size != 1 or call.x_scale.size != 1
        if has_row_grids:
            call = call._replace(
                x_zero=_for_each_row(call, self._byte_copier, call.x_zero),
                x_scale=_for_each_row(call, self._copier, call.x_scale),
            )
        rows, _ = self._byte_copier.rows(call.launcher, call.x)
        line = rows.reshape(1, 1, -1, self._depth, copy=False)
        self._launch_rows(call, self._staged(call, line, 1), 1, has_row_grids=has_row_grids)


def _for_each_row(call: ProductCall, copier: Copier, values: Array) -> Array:
    shape = *call.x.shape[:-1], 1
    if values.shape != shape:
        require_broadcast_to(values, shape, "the input's scale or zero point")
        values = np.broadcast_to(values, shape)
    return copier.dense(call.launcher, values)
