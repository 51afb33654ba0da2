"""Convolution as a product that reads each pixel's window in place, through a table."""

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.kernels.conv.base import Convolution, ConvolutionCall
from tenserve_engine.kernels.gemm.job import FLOAT_PRODUCT, WindowJob
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.gemm.tiling import Sweep, product_job
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.ops.nn.windows import Geometry

# With fewer channels, a whole line of the window is read as one run.
_FEW_CHANNELS = 16


def direct_panels(site: KernelSite, weight: Array, groups: int) -> Array:
    """The weight packed as [group, panel, tap, channel, PANEL]."""

    def matrix() -> Array:
        grouped = np.moveaxis(weight, 1, -1).reshape(groups, len(weight) // groups, -1)
        return grouped.swapaxes(1, 2)

    return packed(site, f"convolution in {groups} groups", [weight], matrix)


def _line_job(threads: int, sweep: Sweep, depth: int) -> WindowJob:
    """A job in which each line of the window is one tap. The input has its side pads already."""
    joined = sweep._replace(kernel=(sweep.kernel[0], 1), before=(sweep.before[0], 0))
    return product_job(threads, joined, depth)


class Direct(Convolution):
    name = "conv.direct"

    def __init__(self, site: KernelSite, weight: Array) -> None:
        self._groups = groups = site["group"]
        super().__init__(site, weight, weight.shape[1] * groups, len(weight))
        self._code = site.link(FLOAT_PRODUCT)
        undilated = self._window.dilations[-1:] in ((), (1,))
        few = groups == 1 and self._channels < _FEW_CHANNELS
        self._reads_lines = few and undilated and self._kernel[-1] > 1
        self._panels = direct_panels(site, weight, groups)

    def _run(self, x: Array, call: ConvolutionCall) -> None:
        if self._reads_lines:
            x = self._padded(call.launcher, x, call.geometry)
            job = call.job(_line_job, x, self._channels * self._kernel[-1])
        else:
            x = self._copier.with_adjacent_columns(call.launcher, x)
            job = call.job(product_job, x, self._channels // self._groups, self._groups)
        call.launch(self._code, job, x=x, panels=self._panels, zeros=self._zeros, bias=self._bias)

    def _padded(self, launcher: Launcher, x: Array, geometry: Geometry) -> Array:
        images, height, width, channels = x.shape
        left, right = geometry.before[-1], geometry.after[-1]
        if not left and not right:
            return self._copier.dense(launcher, x)
        padded = launcher.empty((images, height, left + width + right, channels))
        for margin in padded[:, :, :left], padded[:, :, left + width :]:
            self._copier.copy(launcher, self._zeros[:1], margin)
        self._copier.copy(launcher, x, padded[:, :, left : left + width])
        return padded
