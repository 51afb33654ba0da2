"""Kernels for pooling over one or two spatial axes."""

from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.device.target import LANES
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import channels_first, channels_last
from tenserve_engine.kernels.conv.depthwise import channelwise_job
from tenserve_engine.kernels.conv.job import AVERAGE_POOL, MAX_POOL, ChannelwiseJob
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of
from tenserve_engine.ops.nn.pooling import AveragePool, MaxPool
from tenserve_engine.ops.nn.windows import Geometry, Window

_WHOLE_IMAGE = Window()
# Each channel has one running sum, whose rounding grows with the count.
_MOST_SUMMED = 2**15
_FEW_CHANNELS = f"the input has fewer than {LANES} channels"


@kernel("MaxPool", "AveragePool")
def pool(site: KernelSite) -> Kernel | Decline:
    node, size = site.node, site["kernel_shape"]
    if len(node.outputs) > 1:
        return Decline("it also returns indices")
    if len(size) not in (1, 2):
        return Decline(f"it has {len(size)} spatial axes, not 1 or 2")
    code = site.link(MAX_POOL if node.op_type == "MaxPool" else AVERAGE_POOL)
    assert isinstance(site.numpy_function, MaxPool | AveragePool)
    window, copier, fallback = site.numpy_function.window, Copier(site), site.fallback
    counts_padding = bool(site.attributes.get("count_include_pad"))

    def slide(launcher: Launcher, x: Array) -> Array:
        if x.ndim != len(size) + 2 or not x.size:
            return fallback(launcher, "the input is empty or has the wrong rank", x)
        if x.shape[1] < LANES:
            return fallback(launcher, _FEW_CHANNELS, x)
        geometry = window.over(x.shape[2:], size)
        if 0 in geometry.windows:
            return fallback(launcher, "no window fits the input", x)
        source = copier.with_adjacent_columns(launcher, channels_last(x))
        job = _job(launcher.threads, layout_of(source), geometry, counts_padding)
        out = launcher.empty((len(x), job.out_height, job.out_width, job.out_channels))
        launcher.launch(code, job, x=source, out=out)
        return channels_first(out, x.ndim)

    return Kernel(slide, node.inputs)


@kernel("GlobalAveragePool", "ReduceMean", float32=[0])
def global_average(site: KernelSite) -> Kernel | Decline:
    axes = site.constant(1)
    if axes is None:
        is_global = site.node.op_type == "GlobalAveragePool"
        axes = np.array((2, 3) if is_global else site.attributes.get("axes") or ())
    is_spatial = sorted(axis + 4 * (axis < 0) for axis in axes.ravel().tolist()) == [2, 3]
    if site.node.operands[0].rank != 4 or not is_spatial:
        return Decline("it is not a mean over the height and width of images")
    code, fallback = site.link(AVERAGE_POOL), site.fallback
    keeps_axes = site.attributes.get("keepdims", 1)

    def average(launcher: Launcher, x: Array, *axes: Array | None) -> Array:
        if x.shape[1] < LANES:
            return fallback(launcher, _FEW_CHANNELS, x, *axes)
        if not x.size or x.strides[1] != 4 or x.shape[2] * x.shape[3] > _MOST_SUMMED:
            return fallback(launcher, "the image is empty, large or not channels-last", x, *axes)
        geometry = _WHOLE_IMAGE.over(x.shape[2:], x.shape[2:])
        source, out = channels_last(x), launcher.empty(x.shape[:2])
        job = _job(launcher.threads, layout_of(source), geometry, False)
        launcher.launch(code, job, x=source, out=out)
        return out[..., None, None] if keeps_axes else out

    return Kernel(average, site.node.inputs)


@lru_cache(maxsize=JOBS_KEPT)
def _job(threads: int, source: Layout, geometry: Geometry, counts_padding: bool) -> ChannelwiseJob:
    sweep = Sweep.of(source, geometry, source[0][-1], NO_ACTIVATION.bounds)
    return channelwise_job(threads, sweep, (0, *geometry.after)[-2:], counts_padding)
