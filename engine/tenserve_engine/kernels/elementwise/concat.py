"""The kernel for Concat, which keeps the memory order of its largest input."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import copier_for
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, in_words, memory_order, stored_like


@kernel("Concat", float32=())
def concat(site: KernelSite) -> Kernel | Decline:
    copier, fallback, axis = copier_for(site, site.node.operands), site.fallback, site["axis"]
    if isinstance(copier, Decline):
        return copier

    def concatenate(launcher: Launcher, *parts: Array) -> Array:
        plan = _plan(axis, *map(in_words, parts))
        if plan is None:
            return fallback(launcher, "the inputs' shapes do not fit together", *parts)
        stored, axes, places = plan
        out = launcher.empty(stored, parts[0].dtype).transpose(axes)
        for part, place in zip(parts, places, strict=True):
            copier.copy(launcher, part, out[place])
        return out

    return Kernel(concatenate, site.node.inputs)


@lru_cache(maxsize=JOBS_KEPT)
def _plan(axis: int, *parts: Layout) -> tuple[Ints, Ints, list[tuple[slice, ...]]] | None:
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
    return *stored_like((*before, ends[-1], *after), memory_order(largest[0], [largest])), places
