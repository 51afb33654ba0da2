"""Memory for kernels' outputs, reused within a run and between runs."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from tenserve_engine.ir import Array, DType
from tenserve_engine.ops.budget import reserve

_ALIGNMENT = 64
SLACK = 64
"""Kernels may read this far past the end of an array from the arena."""
_KEPT_BYTES = 256 * 2**20


def _references(blocks: list[Array], index: int) -> int:
    return sys.getrefcount(blocks[index])


_UNSHARED = _references([np.empty(0)], 0)


def detached(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array outside any arena, for an output that outlives its run."""
    reserve(size := math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, np.empty(size + SLACK, np.uint8))


class Arena:
    """A pool of blocks. One is free when no array views it, so no alias is ever overwritten."""

    def __init__(self, retire: Callable[[Array], object]) -> None:
        """`retire` receives each block that is dropped, in case queued work still needs it."""
        self.block_ids: set[int] = set()
        self.is_used = False
        """A block has been lent since the last `release`."""
        self._retire = retire
        self._blocks: list[Array] = []
        self._sizes: list[int] = []
        self._offsets: list[int] = []

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        blocks, self.is_used = self._blocks, True
        for index in range(bisect_left(self._sizes, size), len(blocks)):
            if _references(blocks, index) == _UNSHARED:
                break
        else:
            index = self._grow(size)
        return np.ndarray(shape, dtype, blocks[index], self._offsets[index])

    def release(self) -> None:
        """End a run: give up the blocks that its caller still views, and any excess."""
        self.is_used = False
        for index in reversed(range(len(self._blocks))):
            if _references(self._blocks, index) != _UNSHARED:
                self._remove(index)
        while self.nbytes > _KEPT_BYTES:
            self._remove(-1)

    def _grow(self, size: int) -> int:
        """Trade the largest free block, which is too small, for one with room to grow."""
        reserve(size)
        for index in reversed(range(len(self._blocks))):
            if _references(self._blocks, index) == _UNSHARED:
                self._remove(index)
                break
        size += size // 8
        block = np.empty(size + _ALIGNMENT + SLACK, np.uint8)
        index = bisect_left(self._sizes, size)
        self._blocks.insert(index, block)
        self.block_ids.add(id(block))
        self._sizes.insert(index, size)
        self._offsets.insert(index, -block.ctypes.data % _ALIGNMENT)
        return index

    def _remove(self, index: int) -> None:
        self._retire(self._blocks[index])
        self.block_ids.remove(id(self._blocks[index]))
        del self._blocks[index], self._sizes[index], self._offsets[index]
