"""Layouts of strided arrays.

Layout lives in strides alone. A convolution returns channels-last memory as a view of the usual
shape, elementwise work keeps its input's order, and a kernel copies only what does not suit it.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints

Layout: TypeAlias = tuple[Ints, Ints]
"""An array's shape, and its strides in bytes."""


def layout_of(x: Array) -> Layout:
    return x.shape, x.strides


def in_words(x: Array) -> Layout:
    """The layout that `x` would have with elements of 4 bytes, the size that planning assumes."""
    return x.shape, tuple(stride * 4 // x.itemsize for stride in x.strides)


def steps_over(shape: Ints, layout: Layout) -> Ints:
    """The strides, in 4-byte elements, of an array broadcast to `shape`."""
    own = (0 if size == 1 else stride // 4 for size, stride in zip(*layout, strict=True))
    return (0,) * (len(shape) - len(layout[0])) + tuple(own)


def memory_order(shape: Ints, layouts: Sequence[Layout]) -> Ints:
    """The axes from outermost to innermost, as in the first array that broadcasts least."""
    candidates = (steps_over(shape, layout) for layout in layouts)
    steps = max(candidates, key=lambda steps: sum(map(bool, steps)))
    moved = [axis for axis, step in enumerate(steps) if step]
    ordered = iter(sorted(moved, key=lambda axis: -abs(steps[axis])))
    return tuple(next(ordered) if step else axis for axis, step in enumerate(steps))


def stored_like(shape: Ints, order: Ints) -> tuple[Ints, Ints]:
    """The shape to allocate, and the transposition that gives `shape` in this memory order."""
    return tuple(shape[axis] for axis in order), tuple(map(order.index, range(len(order))))
