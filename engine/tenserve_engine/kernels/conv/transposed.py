"""Transposed convolution."""

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.kernels.conv.base import Convolution, ConvolutionCall
from tenserve_engine.kernels.conv.depthwise import channelwise_job
from tenserve_engine.kernels.conv.job import OVERLAP
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION, Activation
from tenserve_engine.kernels.elementwise.bytecode import program_of
from tenserve_engine.kernels.gemm.job import FLOAT_PRODUCT, WindowJob
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.gemm.tiling import Sweep, dense_job
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.ops.nn.windows import TransposedWindow


def _overlap_job(threads: int, sweep: Sweep, *image: int) -> WindowJob:
    return channelwise_job(threads, sweep._replace(out=image))


class Transposed(Convolution):
    """A product gives each input pixel its patch of the output, and overlaps are then summed."""

    name = "conv.transposed"
    window_type = TransposedWindow

    def __init__(self, site: KernelSite, weight: Array) -> None:
        super().__init__(site, weight, len(weight), weight.shape[1])
        self._multiply = site.link(FLOAT_PRODUCT)
        self._overlap = site.link(OVERLAP)
        self._patch_bias = np.resize(self._bias, weight[0].size)
        self._program = self._formula and program_of(self._formula)

        def matrix() -> Array:
            return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)

        self._panels = packed(site, "patches", [weight], matrix)

    def _run(self, x: Array, call: ConvolutionCall) -> None:
        launcher, geometry, _, activation, out = call
        adjoin = geometry.kernel == geometry.strides and geometry.image == geometry.extent
        if adjoin and set(geometry.dilations) == {1} and not any(geometry.before):
            # Patches that only touch are the output already, in another order.
            patches = self._patches(launcher, x, self._patch_bias, activation)
            lines = patches.reshape(*x.shape[:3], (1, *self._kernel)[-2], -1).swapaxes(2, 3)
            self._copier.copy(launcher, lines, out.reshape(lines.shape))
        else:
            patches = self._patches(launcher, x, None, NO_ACTIVATION)
            job = call.job(_overlap_job, patches, *out.shape[1:3])
            launcher.launch(
                self._overlap,
                job,
                patches=patches,
                bias=self._bias,
                zeros=self._zeros,
                activation=self._program,
                out=out,
            )

    def _patches(
        self, launcher: Launcher, x: Array, bias: Array | None, activation: Activation
    ) -> Array:
        (rows, stride), (bounds, program) = self._copier.rows(launcher, x), activation
        depth, size = self._channels, len(self._patch_bias)
        out = launcher.empty((*x.shape[:3], size))
        job = dense_job(launcher.threads, x.size // depth, stride, depth, size, bounds)
        launcher.launch(
            self._multiply, job, x=rows, panels=self._panels, bias=bias, activation=program, out=out
        )
        return out
