"""Copies of float32 or 8-bit arrays into the layouts that kernels read."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT
from tenserve_engine.ir import Array, DType, Value
from tenserve_engine.ir.dtypes import FLOAT32, INT8, UINT8
from tenserve_engine.kernels.elementwise.job import COPY_BYTES, EVALUATE
from tenserve_engine.kernels.elementwise.traversal import traversal
from tenserve_engine.kernels.registry import KernelSite
from tenserve_engine.kernels.strides import Layout, in_words, steps_over


def copier_for(site: KernelSite, values: Sequence[Value]) -> "Copier | Decline":
    """For a kernel that only moves these values, whichever of the types it is that they have."""
    dtype, *others = {value.dtype for value in values}
    if others or dtype is None or dtype not in (FLOAT32, INT8, UINT8):
        return Decline("the elements are not known to be all float32, all int8 or all uint8")
    return Copier(site, dtype)


class Copier:
    """Launches strided copies. Each method but `copy` returns its input if that already suits."""

    def __init__(self, site: KernelSite, dtype: DType = FLOAT32) -> None:
        self._code = site.link(EVALUATE if dtype == FLOAT32 else COPY_BYTES)

    def copy(self, launcher: Launcher, source: Array, out: Array) -> None:
        if out.size:
            job, table = traversal(launcher.threads, in_words(out), in_words(source))
            launcher.launch(self._code, job, layout=table, out=out, x0=source)

    def dense(self, launcher: Launcher, x: Array) -> Array:
        if x.flags.c_contiguous:
            return x
        out = launcher.empty(x.shape, x.dtype)
        self.copy(launcher, x, out)
        return out

    def with_adjacent_columns(self, launcher: Launcher, x: Array) -> Array:
        return x if x.strides[-1] == x.itemsize or x.shape[-1] == 1 else self.dense(launcher, x)

    def rows(self, launcher: Launcher, x: Array) -> tuple[Array, int]:
        """`x` as equally spaced rows along its last axis, and that spacing."""
        if not x.flags.c_contiguous:
            stride = _row_stride(in_words(x))
            if stride is not None:
                return x, stride
            x = self.dense(launcher, x)
        return x, x.shape[-1]


@lru_cache(maxsize=JOBS_KEPT)
def _row_stride(layout: Layout) -> int | None:
    shape = layout[0]
    *outer, (columns, step) = zip(shape, steps_over(shape, layout), strict=True)
    outer = [(size, stride) for size, stride in outer if size > 1] or [(1, 0)]
    nested = all(a[1] == b[0] * b[1] for a, b in pairwise(outer))
    return outer[-1][1] if nested and (step == 1 or columns == 1) else None
