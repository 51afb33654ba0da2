"""Kernels for convolutions over one or two spatial axes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.device.routine import WindowJob
from tenserve_engine.device.target import LANES
from tenserve_engine.device.workspace import Workspace, current, settled
from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dims
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.transforms import transforms
from tenserve_engine.kernels.elementwise.bytecode import program_of
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier, Layout
from tenserve_engine.kernels.gemm.job import (
    Sweep,
    channels_first,
    channels_last,
    channelwise_job,
    dense_job,
    product_job,
    winograd_job,
)
from tenserve_engine.kernels.gemm.packing import NO_ACTIVATION, Activation, packed, per_column
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.fused.products import finish
from tenserve_engine.ops.nn.windows import Geometry, TransposedWindow, Window
from tenserve_engine.ops.registry import FUSED

# With fewer channels, a whole line of the window is read as one run.
_FEW_CHANNELS = 16
_WINOGRAD_CHANNELS = 24


class _Call(NamedTuple):
    """One convolution's output side. Its arrays are channels-last."""

    workspace: Workspace
    geometry: Geometry
    residual: Array | None
    activation: Activation
    out: Array

    def job(self, make: Callable[..., WindowJob], source: Array, *details: int) -> WindowJob:
        layout, channels = (source.shape, source.strides), self.out.shape[-1]
        threads, bounds = self.workspace.threads, self.activation.bounds
        return _job(make, threads, layout, self.geometry, channels, bounds, *details)

    @property
    def last_operands(self) -> tuple[Array | None, ...]:
        return self.residual, self.activation.program, self.out


@lru_cache(maxsize=PLANS_KEPT)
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


class _Convolution(ABC):
    """What all methods share: checks, layout, and a residual that turns out to broadcast."""

    window_type = Window

    def __init__(self, request: Request, weight: Array, channels: int, out_channels: int) -> None:
        self._window = self.window_type.of(request.attributes)
        self._kernel, self._channels, self._out_channels = weight.shape[2:], channels, out_channels
        self._bias = per_column(request.constant(2), out_channels)
        self._zeros = np.zeros(max(channels * weight.shape[-1], out_channels), np.float32)
        self._copier = Copier(request)
        self._formula = request["activation"]
        self._activation = Activation.of(self._formula)

    def __call__(self, x: Array, residual: Array | None) -> Array:
        if x.ndim != len(self._kernel) + 2 or x.shape[1] != self._channels:
            raise OperatorError(
                f"the input must have rank {len(self._kernel) + 2} and {self._channels} "
                f"channels on axis 1, but its shape is {list(x.shape)}"
            )
        workspace, geometry = current.get(), self._window.over(x.shape[2:], self._kernel)
        sizes = geometry.windows if self.window_type is Window else geometry.image
        out = workspace.empty((len(x), *(1, *sizes)[-2:], self._out_channels))
        result = channels_first(out, x.ndim)
        if not x.size:
            self._copier.copy(workspace, self._bias, out)
        elif residual is None or residual.shape == result.shape:
            if residual is not None:
                residual = self._copier.dense(workspace, channels_last(residual))
            self._run(channels_last(x), _Call(workspace, geometry, residual, self._activation, out))
            return result
        else:
            self._run(channels_last(x), _Call(workspace, geometry, None, NO_ACTIVATION, out))
        return settled(finish)(result, residual, self._formula)

    @abstractmethod
    def _run(self, x: Array, call: _Call) -> None: ...


def _line_job(threads: int, sweep: Sweep, depth: int) -> WindowJob:
    """Each line of the window is one tap, in an input that already has its left and right pads."""
    joined = sweep._replace(kernel=(sweep.kernel[0], 1), before=(sweep.before[0], 0))
    return product_job(threads, joined, depth)


class _Direct(_Convolution):
    def __init__(self, request: Request, weight: Array) -> None:
        self._groups = groups = request["group"]
        super().__init__(request, weight, weight.shape[1] * groups, len(weight))
        self._code = request.code("kernels.gemm.native.product.floats")
        undilated = self._window.dilations[-1:] in ((), (1,))
        few = groups == 1 and self._channels < _FEW_CHANNELS
        self._reads_lines = few and undilated and self._kernel[-1] > 1

        def matrix() -> Array:
            grouped = np.moveaxis(weight, 1, -1).reshape(groups, len(weight) // groups, -1)
            return grouped.swapaxes(1, 2)

        self._panels = packed(request, f"convolution in {groups} groups", [weight], matrix)

    def _run(self, x: Array, call: _Call) -> None:
        if self._reads_lines:
            x = self._padded(call.workspace, x, call.geometry)
            job = call.job(_line_job, x, self._channels * self._kernel[-1])
        else:
            x = self._copier.with_adjacent_columns(call.workspace, x)
            job = call.job(product_job, x, self._channels // self._groups, self._groups)
        operands = x, self._panels, self._zeros, None, self._bias
        call.workspace.launch(self._code, job, *operands, *call.last_operands)

    def _padded(self, workspace: Workspace, x: Array, geometry: Geometry) -> Array:
        images, height, width, channels = x.shape
        left, right = geometry.before[-1], geometry.after[-1]
        if not left and not right:
            return self._copier.dense(workspace, x)
        padded = workspace.empty((images, height, left + width + right, channels))
        for margin in padded[:, :, :left], padded[:, :, left + width :]:
            self._copier.copy(workspace, self._zeros[:1], margin)
        self._copier.copy(workspace, x, padded[:, :, left : left + width])
        return padded


class _Winograd(_Convolution):
    def __init__(self, request: Request, weight: Array) -> None:
        super().__init__(request, weight, weight.shape[1], len(weight))
        self._side = side = _winograd_side(weight, request.node.outputs[0].shape)
        self._code = request.code(f"kernels.conv.native.winograd.convolve_{side}")

        def matrix() -> Array:
            both_axes = np.kron(transforms(side).weights, transforms(side).weights)
            points = both_axes @ weight.transpose(2, 3, 1, 0).reshape(9, -1)
            transformed: Array = points.astype(np.float32).reshape(-1, len(weight))
            return transformed

        self._panels = packed(request, f"Winograd tiles of {side}", [weight], matrix)

    def _run(self, x: Array, call: _Call) -> None:
        x = self._copier.with_adjacent_columns(call.workspace, x)
        job = call.job(winograd_job, x, self._side)
        operands = x, self._panels, self._zeros, self._bias
        call.workspace.launch(self._code, job, *operands, *call.last_operands)


def _winograd_side(weight: Array, out: Shape | None) -> int:
    """Large tiles have four times the weights, which only a large image repays."""
    pixels = None if out is None else dims.product(out[2:])
    if isinstance(pixels, int):
        return 4 if pixels > 64 else 2
    return 4 if weight.shape[0] * weight.shape[1] <= 256 * 256 else 2


class _Depthwise(_Convolution):
    def __init__(self, request: Request, weight: Array) -> None:
        super().__init__(request, weight, len(weight), len(weight))
        self._code = request.code("kernels.conv.native.channelwise.convolve")
        self._taps = request.cache.array("depthwise", [weight], lambda: np.moveaxis(weight, 0, -1))

    def _run(self, x: Array, call: _Call) -> None:
        x = self._copier.with_adjacent_columns(call.workspace, x)
        job = call.job(channelwise_job, x)
        call.workspace.launch(self._code, job, x, self._taps, self._bias, *call.last_operands)


def _overlap_job(threads: int, sweep: Sweep, *image: int) -> WindowJob:
    return channelwise_job(threads, sweep._replace(out=image))


class _Transposed(_Convolution):
    """A product gives each input pixel its patch of the output, and overlaps are then summed."""

    window_type = TransposedWindow

    def __init__(self, request: Request, weight: Array) -> None:
        super().__init__(request, weight, len(weight), weight.shape[1])
        self._multiply = request.code("kernels.gemm.native.product.floats")
        self._overlap = request.code("kernels.conv.native.channelwise.overlap")
        self._patch_bias = np.resize(self._bias, weight[0].size)
        self._program = self._formula and program_of(self._formula)

        def matrix() -> Array:
            return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)

        self._panels = packed(request, "patches", [weight], matrix)

    def _run(self, x: Array, call: _Call) -> None:
        workspace, geometry, _, activation, out = call
        adjoin = geometry.kernel == geometry.strides and geometry.image == geometry.extent
        if adjoin and set(geometry.dilations) == {1} and not any(geometry.before):
            # Patches that only touch are the output already, in another order.
            patches = self._patches(workspace, x, self._patch_bias, activation)
            lines = patches.reshape(*x.shape[:3], (1, *self._kernel)[-2], -1).swapaxes(2, 3)
            self._copier.copy(workspace, lines, out.reshape(lines.shape))
        else:
            patches = self._patches(workspace, x, None, NO_ACTIVATION)
            job = call.job(_overlap_job, patches, *out.shape[1:3])
            workspace.launch(
                self._overlap, job, patches, self._bias, self._zeros, self._program, out
            )

    def _patches(
        self, workspace: Workspace, x: Array, bias: Array | None, activation: Activation
    ) -> Array:
        (rows, stride), (bounds, program) = self._copier.rows(workspace, x), activation
        depth, size = self._channels, len(self._patch_bias)
        out = workspace.empty((*x.shape[:3], size))
        job = dense_job(workspace.threads, x.size // depth, stride, depth, size, bounds)
        operands = rows, self._panels, None, None, bias, None, program, out
        workspace.launch(self._multiply, job, *operands)
        return out


def _weight_of(request: Request) -> Array | None:
    weight = request.constant(1)
    if weight is None or weight.ndim not in (3, 4) or not weight.size or not request.is_fixed(2):
        return None
    return weight


@kernel("Conv", domain=FUSED)
def convolution(request: Request) -> Kernel | None:
    weight, groups = _weight_of(request), request["group"]
    if weight is None or groups < 1 or len(weight) % groups:
        return None
    method: Callable[[Request, Array], _Convolution] = _Direct
    if weight.shape[:2] == (groups, 1) and groups > 1:
        method = _Depthwise
    elif (
        groups == 1
        and weight.shape[2:] == (3, 3)
        and {*request["strides"], *request["dilations"]} <= {1}
        and all(size >= _WINOGRAD_CHANNELS and size % LANES == 0 for size in weight.shape[:2])
    ):
        method = _Winograd
    return Kernel(method(request, weight), [request.input(0), request.input(3)])


@kernel("ConvTranspose", domain=FUSED)
def transposed_convolution(request: Request) -> Kernel | None:
    weight = _weight_of(request)
    if weight is None or request["group"] != 1 or request.input(3):
        return None
    return Kernel(_Transposed(request, weight), [request.input(0), None])
