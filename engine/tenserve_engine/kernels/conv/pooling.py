"""Kernels for pooling over one or two spatial axes."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import ChannelwiseJob
from tenserve_engine.device.target import LANES
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier, Layout
from tenserve_engine.kernels.gemm.job import Sweep, channels_first, channels_last, channelwise_job
from tenserve_engine.kernels.gemm.packing import NO_ACTIVATION
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.nn.windows import Geometry, Window

_WHOLE_IMAGE = Window()
# Each channel has one running sum, whose rounding grows with the count.
_MOST_SUMMED = 2**15


@kernel("MaxPool", "AveragePool")
def pooling(request: Request) -> Kernel | None:
    node, size = request.node, request["kernel_shape"]
    if len(node.outputs) > 1 or node.outputs[0].dtype != FLOAT32 or len(size) not in (1, 2):
        return None
    code = request.code(
        "kernels.conv.native.channelwise.largest"
        if node.op_type == "MaxPool"
        else "kernels.conv.native.channelwise.average"
    )
    window, copier, reference = Window.of(request.attributes), Copier(request), request.reference
    counts_padding = bool(request.attributes.get("count_include_pad"))

    def pool(x: Array) -> Array:
        if x.ndim != len(size) + 2 or not x.size or x.shape[1] < LANES:
            return reference(x)
        workspace, geometry = current.get(), window.over(x.shape[2:], size)
        source = copier.with_adjacent_columns(workspace, channels_last(x))
        job = _job(workspace.threads, (source.shape, source.strides), geometry, counts_padding)
        out = workspace.empty((len(x), job.out_height, job.out_width, job.out_channels))
        workspace.launch(code, job, source, None, None, None, None, out)
        return channels_first(out, x.ndim)

    return Kernel(pool, node.inputs)


@kernel("GlobalAveragePool", "ReduceMean")
def global_average(request: Request) -> Kernel | None:
    x, axes = request.node.operands[0], request.constant(1)
    if axes is None:
        is_global = request.node.op_type == "GlobalAveragePool"
        axes = np.array((2, 3) if is_global else request.attributes.get("axes") or ())
    if x.dtype != FLOAT32 or x.rank != 4:
        return None
    if sorted(axis + 4 * (axis < 0) for axis in axes.ravel().tolist()) != [2, 3]:
        return None
    code, reference = request.code("kernels.conv.native.channelwise.average"), request.reference
    keeps_axes = request.attributes.get("keepdims", 1)

    def average(x: Array, *axes: Array | None) -> Array:
        pixels = x.shape[2] * x.shape[3]
        if not x.size or x.strides[1] != 4 or x.shape[1] < LANES or pixels > _MOST_SUMMED:
            return reference(x, *axes)
        workspace, geometry = current.get(), _WHOLE_IMAGE.over(x.shape[2:], x.shape[2:])
        source, out = channels_last(x), workspace.empty(x.shape[:2])
        job = _job(workspace.threads, (source.shape, source.strides), geometry, False)
        workspace.launch(code, job, source, None, None, None, None, out)
        return out[..., None, None] if keeps_axes else out

    return Kernel(average, request.node.inputs)


@lru_cache(maxsize=PLANS_KEPT)
def _job(threads: int, source: Layout, geometry: Geometry, counts_padding: bool) -> ChannelwiseJob:
    sweep = Sweep.of(source, geometry, source[0][-1], NO_ACTIVATION.bounds)
    bottom, right = (0, *geometry.after)[-2:]
    return channelwise_job(
        threads, sweep, bottom=bottom, right=right, counts_padding=counts_padding
    )
