"""Proves that a node keeps tokens apart, and finds where its operands hold them."""

from collections.abc import Set
from typing import NamedTuple

from tenserve_engine.analysis.batching.transfer import NEVER_BROADCAST
from tenserve_engine.ir import Dim, Expr, Shape, Value, dims
from tenserve_engine.ops import Operator
from tenserve_engine.ops.fused.packed import Axes
from tenserve_engine.ops.site import Site


class Extent(NamedTuple):
    """A request's number of rows and their length, as formulas of its inputs' sizes."""

    rows: Dim
    length: Dim

    @classmethod
    def of(cls, value: Value) -> "Extent | None":
        """The extent that would let this value be packed."""
        sizes = list(_open_sizes(value.shape or ()).values())
        if not 0 < len(sizes) == len(set(sizes)) <= 2 or not dims.is_determined(*sizes):
            return None
        *rows, length = sorted(sizes, key=lambda size: "batch" not in str(size).lower())
        return cls(dims.product(rows), length)

    def axes_of(self, value: Value) -> Axes | None:
        """None unless the value has one part, of a fixed shape, for each token or each row."""
        found = _open_sizes(value.shape or ())
        axes, sizes = list(found), list(found.values())
        if sizes == [self.rows * self.length]:
            return Axes(axes[0], (axes[0],))
        if sizes == [self.rows]:
            return Axes(axes[0])
        if sizes == [self.rows, self.length]:
            return Axes(axes[0], (axes[1],))
        if sizes == [self.length, self.rows]:
            return Axes(axes[1], (axes[0],))
        return None


def _open_sizes(shape: Shape) -> dict[int, Expr]:
    return {axis: size for axis, size in enumerate(shape) if isinstance(size, Expr)}


class Mixes(Exception):
    """A node is not proved to compute each token, or each row, from that one alone."""


def operand_axes(
    site: Site, operator: Operator, position: int, output: int, extent: Extent, shared: Set[Value]
) -> Axes | None:
    """The axes on which an operand must be packed for an output to be; None if it is shared."""
    value, result = site.value(position), extent.axes_of(site.node.outputs[output])
    if operator.rows is None or result is None:
        raise Mixes
    shape, stretches = site.shape(position), operator.name not in NEVER_BROADCAST
    sources: dict[int | None, int] = {}
    for axis, size in enumerate(shape):
        found = operator.rows(site, position, axis)
        target = found[output] if isinstance(found, tuple) else found
        if target in result.named and target not in sources:
            sources[target] = axis
        elif target in result.named or isinstance(size, Expr):
            raise Mixes

    if value in shared or (value.constant is not None):
        if any(shape[axis] != 1 or not stretches for axis in sources.values()):
            raise Mixes
        return None
    if result.named[-1] not in sources:
        raise Mixes
    axes = Axes(sources.get(result.rows), tuple(sources[axis] for axis in result.lengths))
    if not stretches and axes != extent.axes_of(value):
        raise Mixes
    return axes


def element_order(shape: Shape, axes: Axes) -> tuple[bool, int, Dim, Dim, Dim]:
    """Two shapes that agree on this have each token's elements at the same places in memory."""
    first, last = min(axes.named), max(axes.named)
    around = shape[:first], shape[first + 1 : last], shape[last + 1 :]
    before, between, after = map(dims.product, around)
    return axes.rows == first, len(axes.lengths), before, between, after
