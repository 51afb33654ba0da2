"""Open dimensions that several inputs call by one name.

Far more can be folded and fused if those are equal, as they nearly always are. But a name promises
nothing, so a program that relies on a tie is used only for inputs that bear it out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tenserve_engine.ir import Expr, TensorType, Value


class Tie(NamedTuple):
    """An axis of one input, and the axis of an earlier one that it is taken to equal."""

    position: int
    axis: int
    first_position: int
    first_axis: int


def ties_between(inputs: Sequence[Value]) -> list[Tie]:
    """A name that one input repeats, as in `[?, 3, ?, ?]`, only means that the size is open."""
    firsts: dict[Expr, tuple[int, int]] = {}
    ties = []
    for position, value in enumerate(inputs):
        shape = value.shape or ()
        for axis, dim in enumerate(shape):
            if isinstance(dim, Expr) and shape.count(dim) == 1:
                first = firsts.setdefault(dim, (position, axis))
                if first != (position, axis):
                    ties.append(Tie(position, axis, *first))
    return ties


def assume(ties: Sequence[Tie], inputs: Sequence[Value]) -> None:
    """Give tied axes one symbol."""
    shapes = [list(value.shape or ()) for value in inputs]
    for position, axis, first_position, first_axis in ties:
        shapes[position][axis] = shapes[first_position][first_axis]
        inputs[position].type = TensorType(inputs[position].dtype, tuple(shapes[position]))


def hold(ties: Sequence[Tie], arrays: Sequence[Any]) -> bool:
    return all(arrays[a].shape[i] == arrays[b].shape[j] for a, i, b, j in ties)
