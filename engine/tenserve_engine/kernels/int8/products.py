"""Kernels for dense layers and convolutions of 8-bit operands, with float or 8-bit results."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import Code
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import channels_first, channels_last, check_image
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION, Activation
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.int8 import packing, tiling
from tenserve_engine.kernels.int8.job import (
    DEPTHWISE,
    PRODUCT,
    STAGE,
    Header,
    ProductJob,
    rounding_fields,
)
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.packing import Filters
from tenserve_engine.kernels.int8.verification import sound_microkernel
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import layout_of
from tenserve_engine.ops.fused.products import check_depth, finish
from tenserve_engine.ops.fused.quantized import (
    BIAS,
    RESIDUAL,
    SCALE,
    WEIGHT,
    WEIGHT_ZERO,
    X_SCALE,
    X_ZERO,
    X,
)
from tenserve_engine.ops.nn.windows import Geometry, Window
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.ops.tensor.operands import require_broadcast_to

# With this few words in a pixel, a whole line of the window is read as one run.
_FEW_WORDS = 4
_NO_MARGINS = 0, 0
_ZERO, _ONE = np.zeros((), UINT8), np.ones((), FLOAT32)


class _Call(NamedTuple):
    """The operands of one launch. `x` is [image, line, pixel, channel]; all are channels-last."""

    launcher: Launcher
    x: Array
    x_zero: Array
    x_scale: Array
    residual: Array | None
    activation: Activation
    out: Array


class _Product(ABC):
    """What dense layers and convolutions share: packed weights, staging and the launch."""

    def __init__(self, site: KernelSite, code: Code, panels: Array, **fields: Any) -> None:
        self._code, self._stage, self._panels = code, site.link(STAGE), panels
        self._formula, self._addition = map(site.attributes.get, ("activation", "addition"))
        self._activation, levels = Activation.of(self._formula), site.attributes.get("levels")
        self._out_type = FLOAT32 if levels is None else UINT8
        self._copier = Copier(site, self._out_type)
        self._sign_flip = 128 if site.node.operands[X].dtype == INT8 else 0
        self._fields = fields | rounding_fields(levels, self._addition)
        self._fields["sign_flip"] = self._sign_flip

    def __call__(
        self,
        launcher: Launcher,
        x: Array,
        x_zero: Array | None,
        x_scale: Array | None,
        residual: Array | None,
    ) -> Array:
        out, result = self._allocate(launcher, x)
        grid = _ZERO if x_zero is None else x_zero, _ONE if x_scale is None else x_scale
        if residual is None or residual.shape == result.shape:
            if residual is not None:
                residual = self._copier.dense(launcher, self._channels_last(residual))
            if out.size:
                self._run(_Call(launcher, x, *grid, residual, self._activation, out))
            return result
        if out.size:
            self._run(_Call(launcher, x, *grid, None, NO_ACTIVATION, out))
        launcher.sync()
        if self._addition:
            return np.asarray(self._addition(result, residual))
        return finish(result, residual, self._formula)

    @abstractmethod
    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        """Check the input, and make the output: channels-last, and as a view in its own shape."""

    @abstractmethod
    def _channels_last(self, x: Array) -> Array: ...

    @abstractmethod
    def _run(self, call: _Call) -> None: ...

    def _in_words(self, call: _Call, x: Array, groups: int, margins: Ints = _NO_MARGINS) -> Array:
        """Images with each group's channels in whole words of uint8, copied if need be."""
        (images, height, width, channels), launcher = x.shape, call.launcher
        steps = [step for size, step in zip(x.shape[:3], x.strides, strict=False) if size > 1]
        is_ready = x.strides[3] == 1 and not any(size % 4 for size in (channels // groups, *steps))
        if is_ready and not self._sign_flip and margins == _NO_MARGINS:
            return x
        pixel = groups * round_up(channels // groups, 4)
        out = launcher.empty((images, height, width + sum(margins), pixel), UINT8)
        if out.size:
            job = tiling.staging_job(
                launcher.threads, layout_of(x), groups, margins, self._sign_flip
            )
            launcher.launch(self._stage, job, x=x, x_zero=call.x_zero, out=out)
        return out

    def _launch_rows(self, call: _Call, x: Array, groups: int, **fields: Any) -> None:
        """A product of the pixels of `x`, which are equally far apart."""
        rows, words = math.prod(x.shape[:3]), x.shape[3] // groups // 4
        source = (1, 1, rows, x.shape[3]), (0, 0, x.strides[2] if x.shape[2] > 1 else x.shape[3], 1)
        sweep = Sweep(source, (1, rows), call.out.shape[-1], call.activation.bounds)
        fields |= self._fields
        self._launch(
            call, tiling.product_job(call.launcher.threads, sweep, words, groups, **fields), x
        )

    def _launch(self, call: _Call, job: ProductJob, x: Array) -> None:
        if self._out_type == UINT8:
            results = {"level_residual": call.residual, "levels": call.out}
        else:
            results = {"float_residual": call.residual, "floats": call.out}
        call.launcher.launch(
            self._code,
            job,
            x=x,
            x_zero=call.x_zero,
            x_scale=call.x_scale,
            panels=self._panels,
            activation=call.activation.program,
            **results,
        )


def _packed(
    site: KernelSite, microkernel: Microkernel, filters: Filters, groups: int
) -> tuple[Code, Array, dict[str, Any]]:
    """The code, the panels and the job's fields for a product that is not depthwise."""
    build = partial(packing.pack, filters, groups)
    panels = site.cache.array(f"8-bit panels in {groups} groups", filters, build)
    fields = {
        "safe_total": packing.safe_total(panels) if microkernel.saturating else 0,
        "has_weight_zeros": not filters.is_symmetric,
    }
    return site.link(PRODUCT[microkernel]), panels, fields


class _Dense(_Product):
    def __init__(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> None:
        code, panels, fields = _packed(site, microkernel, filters, 1)
        super().__init__(site, code, panels, **fields)
        self._columns, *_, self._depth = filters.levels.shape
        self._byte_copier = Copier(site, UINT8)

    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        check_depth(x, self._depth)
        out = launcher.empty((*x.shape[:-1], self._columns), self._out_type)
        return out, out

    def _channels_last(self, x: Array) -> Array:
        return x

    def _run(self, call: _Call) -> None:
        launcher, each_row = call.launcher, (*call.x.shape[:-1], 1)
        has_row_grids = call.x_zero.size != 1 or call.x_scale.size != 1
        if has_row_grids:
            call = call._replace(
                x_zero=_spread(launcher, self._byte_copier, call.x_zero, each_row),
                x_scale=_spread(launcher, self._copier, call.x_scale, each_row),
            )
        rows = self._byte_copier.rows(launcher, call.x)[0].reshape(
            1, 1, -1, self._depth, copy=False
        )
        self._launch_rows(call, self._in_words(call, rows, 1), 1, has_row_grids=has_row_grids)


def _spread(launcher: Launcher, copier: Copier, values: Array, shape: Ints) -> Array:
    require_broadcast_to(values, shape, "the input's scale or zero point")
    return copier.dense(launcher, np.broadcast_to(values, shape))


class _Convolution(_Product):
    def __init__(
        self, site: KernelSite, filters: Filters, code: Code, panels: Array, **fields: Any
    ) -> None:
        super().__init__(site, code, panels, **fields)
        self._window, self._groups = Window.of(site.attributes), site["group"]
        self._kernel = filters.levels.shape[1 if site.node.operands[WEIGHT].rank == 4 else 2 : 3]
        self._filters, self._channels = len(filters.levels), filters.levels.shape[3] * self._groups

    def _geometry(self, x: Array) -> Geometry:
        return self._window.over(x.shape[2:], self._kernel)

    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        check_image(x, len(self._kernel), self._channels)
        sizes = (1, *self._geometry(x).windows)[-2:]
        out = launcher.empty((len(x), *sizes, self._filters), self._out_type)
        return out, channels_first(out, x.ndim)

    def _channels_last(self, x: Array) -> Array:
        return channels_last(x)

    def _sweep(self, call: _Call, x: Array) -> Sweep:
        return Sweep.of(layout_of(x), self._geometry(call.x), self._filters, call.activation.bounds)


class _Direct(_Convolution):
    def __init__(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> None:
        code, panels, fields = _packed(site, microkernel, filters, site["group"])
        super().__init__(site, filters, code, panels, **fields)
        self._words = ceil_divide(filters.levels.shape[3], 4)
        is_undilated = self._window.dilations[-1:] in ((), (1,))
        is_narrow = self._groups == 1 and self._words < _FEW_WORDS
        self._reads_lines = is_narrow and is_undilated and self._kernel[-1] > 1

    def _run(self, call: _Call) -> None:
        geometry, words = self._geometry(call.x), self._words
        margins = (geometry.before[-1], geometry.after[-1]) if self._reads_lines else _NO_MARGINS
        x = self._in_words(call, channels_last(call.x), self._groups, margins)
        sweep = self._sweep(call, x)
        is_pointwise = sweep.taps == 1 and {*geometry.strides} == {1}
        if is_pointwise and geometry.windows == geometry.image and x.flags.c_contiguous:
            self._launch_rows(call, x, self._groups)
            return
        if self._reads_lines and (x.strides[2] == 4 * words or x.shape[2] == 1):
            words *= self._kernel[-1]
            sweep = sweep._replace(kernel=(sweep.kernel[0], 1))
        sweep = sweep._replace(before=(sweep.before[0], sweep.before[1] - margins[0]))
        job = tiling.product_job(call.launcher.threads, sweep, words, self._groups, **self._fields)
        self._launch(call, job, x)


class _Depthwise(_Convolution):
    def __init__(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> None:
        build = partial(packing.pack_depthwise, filters)
        panels = site.cache.array("8-bit depthwise panels", filters, build)
        super().__init__(site, filters, site.link(DEPTHWISE[microkernel]), panels)

    def _run(self, call: _Call) -> None:
        x, taps = (
            self._in_words(call, channels_last(call.x), 1),
            self._panels.shape[1] - len(Header),
        )
        sweep = self._sweep(call, x)
        self._launch(
            call, tiling.depthwise_job(call.launcher.threads, sweep, taps, **self._fields), x
        )


@kernel("IntegerLinear", "IntegerConv", domain=FUSED, float32=(X_SCALE, SCALE, BIAS, RESIDUAL))
@kernel("QuantizedLinear", "QuantizedConv", domain=FUSED, float32=[SCALE])
def product(site: KernelSite) -> Kernel | Decline:
    weight, scale, groups = (
        site.constant(WEIGHT),
        site.constant(SCALE),
        site.attributes.get("group", 1),
    )
    if weight is None or scale is None or not site.is_fixed(WEIGHT_ZERO, BIAS):
        return Decline("the weight, its grid or the bias is not a constant")
    if not weight.size or groups < 1 or len(weight) % groups:
        return Decline("the weight is empty, or does not divide into its groups")
    levels = weight.T[:, None, None] if weight.ndim == 2 else channels_last(weight)
    zero, bias = site.constant(WEIGHT_ZERO), site.constant(BIAS)
    filters = Filters(
        levels,
        np.zeros(1, INT32) if zero is None else zero.ravel().astype(INT32),
        scale.flatten(),
        np.zeros(1, INT32) if bias is None else bias.flatten(),
    )
    is_depthwise = weight.ndim > 2 and weight.shape[:2] == (groups, 1) and groups > 1
    microkernel = sound_microkernel(site.address_of, is_depthwise)
    if microkernel is None:
        return Decline("no integer microkernel passed its check on this CPU")
    method = _Dense if weight.ndim == 2 else _Depthwise if is_depthwise else _Direct
    operands = [site.input(position) for position in (X, X_ZERO, X_SCALE, RESIDUAL)]
    name = f"int8.{method.__name__[1:].lower()}.{microkernel.name}"
    return Kernel(method(site, microkernel, filters), operands, name=name)
