"""Kernels for convolutions of 8-bit operands over one or two spatial axes."""

from functools import partial

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.target import LANES
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import channels_first, channels_last, check_image
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.int8 import packing, tiling
from tenserve_engine.kernels.int8.job import DEPTHWISE, Header
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.packing import Filters
from tenserve_engine.kernels.int8.products import (
    FLOAT_INPUTS,
    NO_MARGINS,
    Product,
    ProductCall,
    Weights,
    packed_weights,
)
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import layout_of
from tenserve_engine.ops.fused.quantized import SCALE, WEIGHT
from tenserve_engine.ops.nn.windows import Geometry, Window
from tenserve_engine.ops.registry import FUSED

# With fewer words in a pixel, a whole line of the window is read as one run.
_FEW_WORDS = 4


@kernel("IntegerConv", domain=FUSED, float32=FLOAT_INPUTS)
@kernel("QuantizedConv", domain=FUSED, float32=[SCALE])
def convolution(site: KernelSite) -> Kernel | Decline:
    weight, groups = site.constant(WEIGHT), site.attributes.get("group", 1)
    if weight is None or groups < 1 or len(weight) % groups:
        return Decline("the weight is not a constant that divides into its groups")
    is_depthwise = weight.shape[:2] == (groups, 1) and groups > 1
    return (_Depthwise if is_depthwise else _Direct).offer(site)


class _Convolution(Product):
    def __init__(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> None:
        self._window, self._groups = Window.of(site.attributes), site.attributes.get("group", 1)
        self._filters, height, width, depth = filters.levels.shape
        self._kernel = (height, width) if site.node.operands[WEIGHT].rank == 4 else (width,)
        self._channels = depth * self._groups
        super().__init__(site, microkernel, filters)

    def _geometry(self, x: Array) -> Geometry:
        return self._window.over(x.shape[2:], self._kernel)

    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        check_image(x, len(self._kernel), self._channels)
        sizes = (1, *self._geometry(x).windows)[-2:]
        out = launcher.empty((len(x), *sizes, self._filters), self._out_type)
        return out, channels_first(out, x.ndim)

    def _channels_last(self, x: Array) -> Array:
        return channels_last(x)

    def _sweep(self, call: ProductCall, staged: Array) -> Sweep:
        geometry = self._geometry(call.x)
        return Sweep.of(layout_of(staged), geometry, self._filters, call.activation.bounds)


class _Direct(_Convolution):
    name = "direct"

    def _prepare(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> Weights:
        # Groups too narrow to fill a vector are joined, at the cost of multiplying by some zeros.
        groups, most = self._groups, max(LANES * self._groups // self._filters, 1)
        joined = max(count for count in range(1, most + 1) if groups % count == 0)
        self._groups = groups // joined
        self._words = ceil_divide(self._channels // self._groups, 4)
        is_undilated = self._window.dilations[-1:] in ((), (1,))
        is_narrow = self._groups == 1 and self._words < _FEW_WORDS
        self._reads_lines = is_narrow and is_undilated and self._kernel[-1] > 1
        return packed_weights(site, microkernel, filters, groups, joined)

    def _run(self, call: ProductCall) -> None:
        geometry, words = self._geometry(call.x), self._words
        margins = (geometry.before[-1], geometry.after[-1]) if self._reads_lines else NO_MARGINS
        x = self._staged(call, channels_last(call.x), self._groups, margins)
        sweep = self._sweep(call, x)
        is_pointwise = sweep.taps == 1 and {*geometry.strides} == {1}
        if is_pointwise and geometry.windows == geometry.image and x.flags.c_contiguous:
            self._launch_rows(call, x, self._groups)
            return
        sweep = sweep._replace(before=(sweep.before[0], sweep.before[1] - margins[0]))
        if self._reads_lines and x.strides[2] == 4 * words:
            words *= self._kernel[-1]
            sweep = sweep._replace(kernel=(sweep.kernel[0], 1))
        job = tiling.product_job(call.launcher.threads, sweep, words, self._groups, **self._fields)
        self._launch(call, job, x)


class _Depthwise(_Convolution):
    name = "depthwise"
    is_depthwise = True

    def _prepare(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> Weights:
        build = partial(packing.pack_depthwise, filters)
        panels = site.cache.array("8-bit depthwise panels", filters, build)
        return Weights(panels, DEPTHWISE[microkernel], {"taps": panels.shape[1] - len(Header)})

    def _run(self, call: ProductCall) -> None:
        x = self._staged(call, channels_last(call.x), 1)
        job = tiling.depthwise_job(call.launcher.threads, self._sweep(call, x), **self._fields)
        self._launch(call, job, x)
