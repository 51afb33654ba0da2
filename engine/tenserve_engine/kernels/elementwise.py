"""Kernels for elementwise formulas and for concatenation."""

import math
from functools import lru_cache

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.layout import (
    PLANS_KEPT,
    Copier,
    Ints,
    Layout,
    Traversal,
    memory_order,
    traversal,
)
from tenserve_engine.kernels.programs import program_of
from tenserve_engine.kernels.registry import Kernel, Request, kernel
from tenserve_engine.kernels.workspace import current
from tenserve_engine.ops.registry import FUSED

_SMALL_CONCATENATION = 2**15


@kernel("Formula", domain=FUSED)
def formula(request: Request) -> Kernel:
    code, program = request.code("formula.evaluate"), program_of(request["formula"])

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
    shape = np.broadcast_shapes(*(shape for shape, _ in inputs))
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
    copier, reference, given_axis = Copier(request), request.reference, request["axis"]

    def concatenate(*parts: Array) -> Array:
        largest = max(parts, key=lambda part: part.size)
        rank = largest.ndim
        if largest.size < _SMALL_CONCATENATION or not -rank <= given_axis < rank:
            joined: Array = reference(*parts)
            return joined
        axis = given_axis % rank
        others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
        if len(others) > 1:
            joined = reference(*parts)
            return joined
        _, before, after = others.pop()
        shape = (*before, sum(part.shape[axis] for part in parts), *after)
        order = memory_order(largest.shape, [(largest.shape, largest.strides)])
        stored, axes = _stored_like(shape, order)
        workspace = current.get()
        out = workspace.empty(stored).transpose(axes)
        start = 0
        for part in parts:
            stop = start + part.shape[axis]
            copier.copy(workspace, part, out[(slice(None),) * axis + (slice(start, stop),)])
            start = stop
        return out

    return Kernel(concatenate, request.node.inputs)
