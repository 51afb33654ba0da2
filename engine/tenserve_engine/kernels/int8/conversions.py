"""Kernels for elementwise operators on 8-bit levels. Each keeps its input's order in memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, Routine
from tenserve_engine.ir import Array, Value
from tenserve_engine.ir.dtypes import FLOAT32, UINT8
from tenserve_engine.ir.sizes import Ints, ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.int8.job import (
    ADD,
    DEQUANTIZE,
    DYNAMIC_QUANTIZE,
    EXTREMES,
    LOOK_UP,
    QUANTIZE,
    FlatJob,
    SlicesJob,
    rounding_fields,
)
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import in_words, memory_order
from tenserve_engine.ops.registry import FUSED, MICROSOFT

_COST_PER_ELEMENT = 6


def _share(threads: int, size: int) -> int:
    return round_up(ceil_divide(size, wanted_tasks(size * _COST_PER_ELEMENT, threads)), 64)


@lru_cache(maxsize=JOBS_KEPT)
def _flat_job(threads: int, size: int, **fields: Any) -> FlatJob:
    share = _share(threads, size)
    return FlatJob(
        tasks=ceil_divide(size, share),
        cost=size * _COST_PER_ELEMENT,
        keeps_subnormals=True,
        size=size,
        task_size=share,
        **fields,
    )


def _orders(x: Array) -> tuple[Ints, Ints]:
    """The transposition that puts the axes of `x` in memory order, and the one that undoes it."""
    order = memory_order(x.shape, [in_words(x)])
    return order, tuple(map(order.index, range(x.ndim)))


def _mapping(
    site: KernelSite, routine: Routine, fields: dict[str, Any], **constants: Array
) -> Callable[..., Array]:
    """The kernel function for a routine that maps `x`, and perhaps `other`, to `out`."""
    x_type, out_type = site.node.operands[0].dtype, site.node.outputs[0].dtype
    assert x_type is not None and out_type is not None
    code, copier, fallback = site.link(routine), Copier(site, x_type), site.fallback

    def apply(launcher: Launcher, x: Array, other: Array | None = None, **more: Array) -> Array:
        if other is not None and other.shape != x.shape:
            return fallback(launcher, "the inputs broadcast", x, other)
        order, inverse = _orders(x)
        x = copier.dense(launcher, x.transpose(order))
        out = launcher.empty(x.shape, out_type)
        if x.size:
            if other is not None:
                more["other"] = copier.dense(launcher, other.transpose(order))
            job = _flat_job(launcher.threads, x.size, **fields)
            launcher.launch(code, job, x=x, out=out, **constants, **more)
        return out.transpose(inverse)

    return apply


def _conversion(site: KernelSite, routine: Routine, types: tuple[Any, Any]) -> Kernel | Decline:
    node, scale = site.node, site.constant(1)
    zero = site.input(2) or Value.of(np.zeros((), UINT8))
    if (node.operands[0].dtype, node.outputs[0].dtype) != types or site.attributes.get("precision"):
        return Decline("it does not convert between float32 and uint8")
    if scale is None or scale.size != 1:
        return Decline("the scale is not one constant number")
    if zero.shape not in ((), (1,)) or zero.dtype != UINT8:
        return Decline("the zero point is not one uint8")
    if zero.constant is not None:
        fields = {"scale": scale.item(), "zero_point": zero.constant.item()}
        return Kernel(_mapping(site, routine, fields), node.inputs[:1])
    if routine is not DEQUANTIZE:
        return Decline("the zero point is not a constant")
    apply = _mapping(site, routine, {"scale": scale.item()})
    return Kernel(lambda launcher, x, at: apply(launcher, x, x_zero=at), [node.inputs[0], zero])


@kernel("QuantizeLinear", float32=(0, 1))
@kernel("QuantizeLinear", domain=MICROSOFT, float32=(0, 1))
def quantize(site: KernelSite) -> Kernel | Decline:
    return _conversion(site, QUANTIZE, (FLOAT32, UINT8))


@kernel("DequantizeLinear", float32=[1])
@kernel("DequantizeLinear", domain=MICROSOFT, float32=[1])
def dequantize(site: KernelSite) -> Kernel | Decline:
    return _conversion(site, DEQUANTIZE, (UINT8, FLOAT32))


@kernel("QuantizedAdd", domain=FUSED, float32=())
def add(site: KernelSite) -> Kernel:
    return Kernel(_mapping(site, ADD, rounding_fields(addition=site["addition"])), site.node.inputs)


@kernel("Lookup", domain=FUSED, float32=())
def look_up(site: KernelSite) -> Kernel | Decline:
    table = site.constant(1)
    if table is None or table.shape != (256,):
        return Decline("the table is not a constant of 256 entries")
    return Kernel(_mapping(site, LOOK_UP, {}, table=table.copy()), site.node.inputs[:1])


@lru_cache(maxsize=JOBS_KEPT)
def _slices_job(threads: int, size: int, slice_size: int, slice_rows: int) -> SlicesJob:
    slices, task_slices = (
        ceil_divide(size, slice_size),
        ceil_divide(_share(threads, size), slice_size),
    )
    return SlicesJob(
        tasks=ceil_divide(slices, task_slices),
        cost=size * _COST_PER_ELEMENT,
        keeps_subnormals=True,  # A scale of 0 would lose every value.
        size=size,
        slices=slices,
        slice_size=slice_size,
        task_slices=task_slices,
        slice_rows=slice_rows,
    )


@kernel("DynamicQuantizeLinear")
@kernel("DynamicQuantizeSpans", domain=FUSED, float32=[0])
def quantize_dynamically(site: KernelSite) -> Kernel:
    find_extremes, round_to_levels = site.link(EXTREMES), site.link(DYNAMIC_QUANTIZE)
    copier, fallback = Copier(site), site.fallback

    def launch(
        launcher: Launcher, job: SlicesJob, x: Array, spans: Array | None, grid_shape: Ints
    ) -> tuple[Array, Array, Array]:
        x, extremes = copier.dense(launcher, x), launcher.empty((job.slices, 2))
        out = launcher.empty(x.shape, UINT8)
        scale, zero_point = launcher.empty(grid_shape), launcher.empty(grid_shape, UINT8)
        launcher.launch(find_extremes, job, x=x, extremes=extremes)
        results = {"out": out, "scale": scale, "zero_point": zero_point}
        launcher.launch(round_to_levels, job, x=x, extremes=extremes, spans=spans, **results)
        return out, scale, zero_point

    def whole(launcher: Launcher, x: Array) -> tuple[Array, ...]:
        if not x.size:
            return tuple(fallback(launcher, "the input is empty", x))
        order, inverse = _orders(x)
        job = _slices_job(launcher.threads, x.size, _share(launcher.threads, x.size), 0)
        out, *grid = launch(launcher, job, x.transpose(order), None, ())
        return out.transpose(inverse), *grid

    def by_spans(launcher: Launcher, x: Array, spans: Array) -> tuple[Array, ...]:
        rows = math.prod(x.shape[:-1])
        if not x.size or not spans.size or rows % len(spans) or not spans.flags.c_contiguous:
            return tuple(fallback(launcher, "the spans do not divide the input's rows", x, spans))
        job = _slices_job(launcher.threads, x.size, x.size // len(spans), rows // len(spans))
        return launch(launcher, job, x, spans, (*x.shape[:-1], 1))

    return Kernel(by_spans if site.input(1) else whole, site.node.inputs)
