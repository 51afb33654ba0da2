"""What dense layers and convolutions of 8-bit operands share: weights, staging and the launch."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import Routine
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tenserve_engine.ir.sizes import Ints, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import channels_last
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION, Activation
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.int8 import packing, tiling
from tenserve_engine.kernels.int8.job import PRODUCT, STAGE, ProductJob, rounding_fields
from tenserve_engine.kernels.int8.microkernels import Microkernel
from tenserve_engine.kernels.int8.packing import Filters
from tenserve_engine.kernels.int8.verification import sound_microkernel
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.kernels.strides import layout_of
from tenserve_engine.ops.fused import quantized
from tenserve_engine.ops.fused.products import finish

FLOAT_INPUTS = quantized.X_SCALE, quantized.SCALE, quantized.BIAS, quantized.RESIDUAL
"""The float32 inputs of a product that gives floats."""
NO_MARGINS = 0, 0
_OPERANDS = quantized.X, quantized.X_ZERO, quantized.X_SCALE, quantized.RESIDUAL
_ZERO, _ONE = np.zeros((), UINT8), np.ones((), FLOAT32)


class ProductCall(NamedTuple):
    """The operands of one call. The residual and the output are channels-last."""

    launcher: Launcher
    x: Array
    x_zero: Array
    x_scale: Array
    residual: Array | None
    activation: Activation
    out: Array


class Weights(NamedTuple):
    """Packed weights, the routine that multiplies by them, and what its job must say of them."""

    panels: Array
    routine: Routine
    fields: dict[str, Any]


def packed_weights(
    site: KernelSite, microkernel: Microkernel, filters: Filters, groups: int = 1, joined: int = 1
) -> Weights:
    """For any product but a depthwise one. Each `joined` neighbouring groups become one."""
    panels = site.cache.array(
        f"8-bit panels of {groups} groups, joined by {joined}",
        filters,
        lambda: packing.pack(filters.joined(groups, joined), groups // joined),
    )
    fields = {
        "safe_total": packing.safe_total(panels) if microkernel.saturating else 0,
        "has_weight_zeros": not filters.is_symmetric,
    }
    return Weights(panels, PRODUCT[microkernel], fields)


class Product(ABC):
    """A kernel for one of the four integer products. A subclass launches its routine in `_run`."""

    name: str
    is_depthwise = False

    def __init__(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> None:
        self._panels, routine, fields = self._prepare(site, microkernel, filters)
        self._code, self._stage = site.link(routine), site.link(STAGE)
        self._formula, self._addition = map(site.attributes.get, ("activation", "addition"))
        self._activation, levels = Activation.of(self._formula), site.attributes.get("levels")
        self._out_type = FLOAT32 if levels is None else UINT8
        self._copier = Copier(site, self._out_type)
        self._sign_flip = 128 if site.node.operands[quantized.X].dtype == INT8 else 0
        self._fields = fields | rounding_fields(levels, self._addition)
        self._fields["sign_flip"] = self._sign_flip

    @classmethod
    def offer(cls, site: KernelSite) -> Kernel | Decline:
        filters = _filters_of(site)
        if isinstance(filters, Decline):
            return filters
        microkernel = sound_microkernel(site.address_of, cls.is_depthwise)
        if microkernel is None:
            return Decline("no integer microkernel passed its check on this CPU")
        operands, name = list(map(site.input, _OPERANDS)), f"int8.{cls.name}.{microkernel.name}"
        return Kernel(cls(site, microkernel, filters), operands, name=name)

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
                self._run(ProductCall(launcher, x, *grid, residual, self._activation, out))
            return result
        # The residual broadcasts.
        if out.size:
            self._run(ProductCall(launcher, x, *grid, None, NO_ACTIVATION, out))
        launcher.sync()
        if self._addition:
            return np.asarray(self._addition(result, residual))
        return finish(result, residual, self._formula)

    @abstractmethod
    def _prepare(self, site: KernelSite, microkernel: Microkernel, filters: Filters) -> Weights:
        """Read the node's attributes, and pack its weights."""

    @abstractmethod
    def _allocate(self, launcher: Launcher, x: Array) -> tuple[Array, Array]:
        """Check the input, and make the output: channels-last, and as a view in its own shape."""

    @abstractmethod
    def _channels_last(self, x: Array) -> Array: ...

    @abstractmethod
    def _run(self, call: ProductCall) -> None: ...

    def _staged(
        self, call: ProductCall, x: Array, groups: int, margins: Ints = NO_MARGINS
    ) -> Array:
        """Images with each group's channels in whole words of uint8, copied if need be."""
        (images, height, width, channels), launcher = x.shape, call.launcher
        steps = [step for size, step in zip(x.shape[:3], x.strides, strict=False) if size > 1]
        is_ready = x.strides[3] == 1 and not any(size % 4 for size in (channels // groups, *steps))
        if is_ready and not self._sign_flip and margins == NO_MARGINS:
            return x
        pixel = groups * round_up(channels // groups, 4)
        out = launcher.empty((images, height, width + sum(margins), pixel), UINT8)
        if out.size:
            details = layout_of(x), groups, margins, self._sign_flip
            job = tiling.staging_job(launcher.threads, *details)
            launcher.launch(self._stage, job, x=x, x_zero=call.x_zero, out=out)
        return out

    def _launch_rows(self, call: ProductCall, x: Array, groups: int, **fields: Any) -> None:
        """A product whose rows are the pixels of staged images, which are equally far apart."""
        rows, depth = math.prod(x.shape[:3]), x.shape[3]
        source = (1, 1, rows, depth), (0, 0, x.strides[2] if x.shape[2] > 1 else depth, 1)
        sweep = Sweep(source, (1, rows), call.out.shape[-1], call.activation.bounds)
        words, threads = depth // groups // 4, call.launcher.threads
        job = tiling.product_job(threads, sweep, words, groups, **self._fields, **fields)
        self._launch(call, job, x)

    def _launch(self, call: ProductCall, job: ProductJob, x: Array) -> None:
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


def _filters_of(site: KernelSite) -> Filters | Decline:
    weight, scale = site.constant(quantized.WEIGHT), site.constant(quantized.SCALE)
    zero, bias = site.constant(quantized.WEIGHT_ZERO), site.constant(quantized.BIAS)
    if weight is None or scale is None or not site.is_fixed(quantized.WEIGHT_ZERO, quantized.BIAS):
        return Decline("the weight, its grid or the bias is not a constant")
    if not weight.size:
        return Decline("the weight is empty")
    return Filters(
        weight.T[:, None, None] if weight.ndim == 2 else channels_last(weight),
        np.zeros(1, INT32) if zero is None else zero.ravel().astype(INT32),
        scale.flatten(),
        np.zeros(1, INT32) if bias is None else bias.flatten(),
    )
