"""What every method of convolution shares: checks, the channels-last layout and the residual."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, Code, Job
from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION, Activation
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.job import WindowJob
from tenserve_engine.kernels.gemm.packing import per_column
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.kernels.strides import Layout, layout_of
from tenserve_engine.ops.fused.products import finish
from tenserve_engine.ops.nn.windows import Geometry, Window


def channels_last(x: Array) -> Array:
    """A view of [N, C, H, W] or [N, C, W] as [N, H, W, C]."""
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x.transpose(0, 2, 1)[:, None]


def channels_first(out: Array, rank: int) -> Array:
    return out.transpose(0, 3, 1, 2) if rank == 4 else out[:, 0].transpose(0, 2, 1)


def check_image(x: Array, spatial_axes: int, channels: int) -> None:
    if x.ndim != spatial_axes + 2 or x.shape[1] != channels:
        raise OperatorError(
            f"the input must have rank {spatial_axes + 2} and {channels} "
            f"channels on axis 1, but its shape is {list(x.shape)}"
        )


class ConvolutionCall(NamedTuple):
    """The output side of one call of a convolution. Its arrays are channels-last."""

    launcher: Launcher
    geometry: Geometry
    residual: Array | None
    activation: Activation
    out: Array

    def job(self, make: Callable[..., WindowJob], source: Array, *details: int) -> WindowJob:
        """The cached result of `make(threads, sweep, *details)` for this call over `source`."""
        layout, channels = layout_of(source), self.out.shape[-1]
        threads, bounds = self.launcher.threads, self.activation.bounds
        return _job(make, threads, layout, self.geometry, channels, bounds, *details)

    def launch(self, code: Code, job: Job, **operands: Array) -> None:
        """Launch the routine that writes the output, with its residual and activation."""
        self.launcher.launch(
            code,
            job,
            residual=self.residual,
            activation=self.activation.program,
            out=self.out,
            **operands,
        )


@lru_cache(maxsize=JOBS_KEPT)
def _job(
    make: Callable[..., WindowJob],
    threads: int,
    source: Layout,
    geometry: Geometry,
    out_channels: int,
    bounds: tuple[float, float],
    *details: int,
) -> WindowJob:
    return make(threads, Sweep.of(source, geometry, out_channels, bounds), *details)


class Convolution(ABC):
    """A convolution kernel. A subclass packs the weight, and launches its routines in `_run`."""

    name: str
    window_type = Window

    def __init__(self, site: KernelSite, weight: Array, channels: int, out_channels: int) -> None:
        self._window = self.window_type.of(site.attributes)
        self._kernel, self._channels, self._out_channels = weight.shape[2:], channels, out_channels
        self._bias = per_column(site.constant(2), out_channels)
        self._zeros = np.zeros(max(channels * weight.shape[-1], out_channels), np.float32)
        self._copier = Copier(site)
        self._formula = site["activation"]
        self._activation = Activation.of(self._formula)

    def __call__(self, launcher: Launcher, x: Array, residual: Array | None) -> Array:
        check_image(x, len(self._kernel), self._channels)
        geometry = self._window.over(x.shape[2:], self._kernel)
        sizes = geometry.windows if self.window_type is Window else geometry.image
        out = launcher.empty((len(x), *(1, *sizes)[-2:], self._out_channels))
        result = channels_first(out, x.ndim)
        if not x.size:
            self._copier.copy(launcher, self._bias, out)
        elif residual is None or residual.shape == result.shape:
            if residual is not None:
                residual = self._copier.dense(launcher, channels_last(residual))
            self._run(
                channels_last(x),
                ConvolutionCall(launcher, geometry, residual, self._activation, out),
            )
            return result
        else:
            self._run(
                channels_last(x), ConvolutionCall(launcher, geometry, None, NO_ACTIVATION, out)
            )
        # The input is empty, or the residual broadcasts.
        launcher.sync()
        return finish(result, residual, self._formula)

    @abstractmethod
    def _run(self, x: Array, call: ConvolutionCall) -> None: ...
