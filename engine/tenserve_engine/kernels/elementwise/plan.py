"""Kernels for elementwise formulas and for concatenation."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.bytecode import program_of
from tenserve_engine.kernels.elementwise.copies import (
    PLANS_KEPT,
    Copier,
    Layout,
    Traversal,
    memory_order,
    traversal,
)
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.ops.tensor.operands import unbroadcastable


@kernel("Formula", domain=FUSED)
def formula(request: Request) -> Kernel:
    code, program = (
        request.code("kernels.elementwise.native.formula.evaluate"),
        program_of(request["formula"]),
    )

    def evaluate(*inputs: Array) -> Array:
        workspace = current.get()
        stored, axes, plan = _plan(workspace.threads, *[(x.shape, x.strides) for x in inputs])
        out = workspace.empty(stored)
        if plan:
            workspace.launch(code, plan.job, program, plan.table, out, *inputs)
        return out.transpose(axes) if axes else out

    return Kernel(evaluate, request.node.inputs)


@lru_cache(maxsize=PLANS_KEPT)
def _plan(threads: int, *inputs: Layout) -> tuple[Ints, Ints | None, Traversal | None]:
    shapes = [shape for shape, _ in inputs]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise unbroadcastable(*shapes) from None
    stored, axes = _stored_like(shape, memory_order(shape, inputs))
    strides = tuple(4 * math.prod(stored[axis + 1 :]) for axis in axes)
    plan = traversal(threads, (shape, strides), *inputs) if all(shape) else None
    return stored, None if list(axes) == sorted(axes) else axes, plan


def _stored_like(shape: Ints, order: Ints) -> tuple[Ints, Ints]:
    """The shape to allocate, and the transposition that gives `shape` in this memory order."""
    return tuple(shape[axis] for axis in order), tuple(map(order.index, range(len(order))))


@kernel("Concat")
def concatenation(request: Request) -> Kernel | None:
    if request.node.outputs[0].dtype != FLOAT32:
        return None
    copier, reference, axis = Copier(request), request.reference, request["axis"]

    def concatenate(*parts: Array) -> Array:
        plan = _concatenation_plan(axis, *[(part.shape, part.strides) for part in parts])
        if plan is None:
            return reference(*parts)
        stored, axes, places = plan
        workspace = current.get()
        out = workspace.empty(stored).transpose(axes)
        for part, place in zip(parts, places, strict=True):
            copier.copy(workspace, part, out[place])
        return out

    return Kernel(concatenate, request.node.inputs)


@lru_cache(maxsize=PLANS_KEPT)
def _concatenation_plan(
    axis: int, *parts: Layout
) -> tuple[Ints, Ints, list[tuple[slice, ...]]] | None:
    largest = max(parts, key=lambda part: math.prod(part[0]))
    rank = len(largest[0])
    if not -rank <= axis < rank:
        return None
    axis %= rank
    (_, before, after), *others = {(len(s), s[:axis], s[axis + 1 :]) for s, _ in parts}
    if others:
        return None
    ends = list(accumulate((shape[axis] for shape, _ in parts), initial=0))
    places = [(*[slice(None)] * axis, slice(*span)) for span in pairwise(ends)]
    return *_stored_like((*before, ends[-1], *after), memory_order(largest[0], [largest])), places
