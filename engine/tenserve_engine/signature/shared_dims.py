"""Open dimensions that several inputs call by one name.

Far more can be folded and fused if those are equal, as they nearly always are. But a name promises
nothing, so a program that assumes it is used only for inputs that bear it out.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tenserve_engine.ir import Expr, TensorType, Value
from tenserve_engine.ir.sizes import Ints


class SharedDim(NamedTuple):
    """An open dimension that several inputs have."""

    name: str
    axes: tuple[tuple[int, int], ...]
    """Where it occurs: the position of an input, and one of its axes."""

    def sizes(self, shapes: Sequence[Ints]) -> dict[int, int]:
        """Its size in each input that has it, by position."""
        return {position: shapes[position][axis] for position, axis in self.axes}

    def holds(self, shapes: Sequence[Ints]) -> bool:
        return len({shapes[position][axis] for position, axis in self.axes}) == 1


def shared_dims(inputs: Sequence[Value]) -> tuple[SharedDim, ...]:
    """The dimensions that several inputs name alike.

    A name that one input repeats, as in `[?, 3, ?, ?]`, only means that the size is open.
    """
    places = defaultdict(list)
    for position, value in enumerate(inputs):
        shape = value.shape or ()
        for axis, dim in enumerate(shape):
            if isinstance(dim, Expr) and shape.count(dim) == 1:
                places[dim].append((position, axis))
    return tuple(SharedDim(str(dim), tuple(axes)) for dim, axes in places.items() if len(axes) > 1)


def likely_shared_dims(inputs: Sequence[Value]) -> tuple[SharedDim, ...]:
    """`shared_dims` or, if the converter shared no name, the open sizes on the same axis."""
    if shared := shared_dims(inputs):
        return shared
    places = defaultdict(list)
    for position, value in enumerate(inputs):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, Expr):
                places[axis].append((position, axis))
    return tuple(SharedDim("?", tuple(axes)) for axes in places.values() if len(axes) > 1)


def assume_equal(shared: Sequence[SharedDim], inputs: Sequence[Value]) -> None:
    """Give the axes of each shared dimension one symbol."""
    shapes = [list(value.shape or ()) for value in inputs]
    for _, ((first, first_axis), *others) in shared:
        for position, axis in others:
            shapes[position][axis] = shapes[first][first_axis]
            inputs[position].type = TensorType(inputs[position].dtype, tuple(shapes[position]))
