"""Checks a microkernel against numpy before it is first used."""

import ctypes
import itertools
import logging
from collections.abc import Callable
from functools import cache

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import INT8, INT32, INT64, UINT8
from tenserve_engine.kernels.int8.job import WIDTH
from tenserve_engine.kernels.int8.microkernels import CANDIDATES, Microkernel
from tenserve_engine.kernels.int8.packing import Filters, pack

_MULTIPLY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)
_ZERO_POINT = 37

_log = logging.getLogger("tenserve_engine")


def sound_microkernel(address_of: Callable[[str], int], is_channelwise: bool) -> Microkernel | None:
    """The fastest that this CPU runs, and runs right."""
    for microkernel in CANDIDATES:
        name = microkernel.routine(is_channelwise)
        if _passes(name, address_of(name), is_channelwise):
            return microkernel
    return None


@cache
def _passes(name: str, address: int, is_channelwise: bool) -> bool:
    passes = sums_are_exact(address, is_channelwise, rows=11, columns=WIDTH - 5, taps=2, words=4)
    if not passes:
        _log.warning("the kernel %s gives wrong sums on this CPU, so it will not be used", name)
    return passes


def sums_are_exact(
    address: int, is_channelwise: bool, rows: int, columns: int, taps: int, words: int
) -> bool:
    """Runs a microkernel's routine on one block of bytes, half of which are at their extremes."""
    rng, depth = np.random.default_rng(0), 4 if is_channelwise else 4 * words
    shape = (taps, rows, WIDTH, 4) if is_channelwise else (taps, rows, 1, depth)
    x = rng.integers(-128, 384, shape).clip(0, 255).astype(UINT8)
    weights = rng.integers(-256, 256, (columns, 1, taps, depth)).clip(-128, 127).astype(INT8)
    bias, zero = rng.integers(-(2**20), 2**20, columns, INT32), np.zeros((), INT32)
    centered = np.broadcast_to(x[:, :, :columns].astype(INT64), (taps, rows, columns, depth))
    expected = np.einsum("trcd,ctd->rc", centered - _ZERO_POINT, weights[:, 0]) + bias

    panel = pack(Filters(weights, zero, zero, bias))
    table = x.ctypes.data + np.arange(taps * rows, dtype=INT64) * x.strides[1]
    groups = [] if is_channelwise else [size for size in (1, 2) if words % size == 0]
    for overflows in None, *(_every_group(rows, taps, words, size) for size in groups):
        sums = np.zeros((rows + 1, WIDTH), INT32)
        _MULTIPLY(address)(
            rows, columns, table.ctypes.data, taps, depth // 4, panel.ctypes.data, _ZERO_POINT,
            0 if overflows is None else overflows.ctypes.data, sums.ctypes.data,
        )  # fmt: skip
        if not np.array_equal(sums[:rows, :columns], expected):
            return False
    return True


def _every_group(rows: int, taps: int, words: int, size: int) -> Array:
    """A list of overflows that names every group of `size` words."""
    entries = list(itertools.product(range(rows), range(taps), range(0, words, size)))
    return np.array([(len(entries), size, 0), *entries], INT32)
