"""The kernel for rotary position embeddings."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.attention.rotary_job import ROTATE, RotaryJob
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.partition import wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of, steps_over
from tenserve_engine.ops.nn.attention.core import merge_heads
from tenserve_engine.ops.nn.attention.rotary import Rotary
from tenserve_engine.ops.registry import MICROSOFT

_ELEMENT_COST = 8


class Rotator:
    """Launches the rotation of each pair of a head's elements by its position's angle."""

    def __init__(self, site: KernelSite, interleaved: bool) -> None:
        self._code, self._copier, self._interleaved = site.link(ROTATE), Copier(site), interleaved

    def rotate(self, launcher: Launcher, x: Array, cos: Array, sin: Array, out: Array) -> None:
        """Write the rotation of `x` into `out`, whose columns are adjacent.

        No array is empty, and the angles fit `x`.
        """
        x, cos, sin = (self._copier.with_adjacent_columns(launcher, a) for a in (x, cos, sin))
        layouts = map(layout_of, (x, out, cos[:, None], sin[:, None]))
        job, strides = _plan(launcher.threads, self._interleaved, *layouts)
        launcher.launch(self._code, job, strides=strides, x=x, cos=cos, sin=sin, out=out)


@lru_cache(maxsize=JOBS_KEPT)
def _plan(threads: int, interleaved: bool, *layouts: Layout) -> tuple[RotaryJob, Array]:
    batch, heads, tokens, depth = layouts[0][0]
    cost = batch * heads * tokens * depth * _ELEMENT_COST
    task_tokens = ceil_divide(batch * tokens, wanted_tasks(cost, threads))
    job = RotaryJob(
        tasks=ceil_divide(batch * tokens, task_tokens),
        cost=cost,
        batch=batch,
        heads=heads,
        tokens=tokens,
        depth=depth,
        pairs=layouts[2][0][3],
        interleaved=interleaved,
        task_tokens=task_tokens,
    )
    return job, np.array([steps_over(layout[0], layout) for layout in layouts], np.int64)


@kernel("RotaryEmbedding", float32=(0, 1, 2))
@kernel("RotaryEmbedding", domain=MICROSOFT, float32=(0, 2, 3))
def rotary(site: KernelSite) -> Kernel:
    operator, node = site.numpy_function, site.node
    positions = site.input(1 if node.domain else 3)
    assert isinstance(operator, Rotary)
    rotator, fallback = Rotator(site, operator.interleaved), site.fallback

    def rotate(launcher: Launcher, x: Array, *others: Array) -> Array:
        heads, cos, sin = operator.operands(x, *others)
        if not heads.size or not cos.size:
            return fallback(launcher, "the input is empty", x, *others)
        batch, count, tokens, width = heads.shape
        out = launcher.empty((batch, tokens, count, width)).swapaxes(1, 2)
        rotator.rotate(launcher, heads, cos, sin, out)
        return out if x.ndim == 4 else merge_heads(out)

    return Kernel(rotate, node.inputs, node.inputs[1:] if positions else ())
