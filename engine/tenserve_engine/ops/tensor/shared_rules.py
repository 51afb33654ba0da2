"""Rules that the tensor operators share."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from tenserve_engine.ir import Array, Dim, Expr, Shape, dims
from tenserve_engine.ops.batch_rules import broadcasting
from tenserve_engine.ops.registry import RowsRule, ShapeRule, ValuesRule
from tenserve_engine.ops.shape_rules import broadcast_inputs, like_input
from tenserve_engine.ops.site import Site, Unknown, normalize_axis

# Two for each axis of the largest tensor that numpy can hold.
_MAX_SETTINGS = 128


class Rules(TypedDict):
    """Keywords of `op` that several declarations share."""

    shape: ShapeRule
    rows: RowsRule


class RulesWithValues(Rules):
    values: ValuesRule


def same_axis(site: Site, position: int, axis: int) -> int | None:
    """Each axis of the first input stays where it is; other inputs are settings."""
    return axis if position == 0 else None


def same_axis_except(mixed: Callable[[Site], Sequence[int]]) -> RowsRule:
    """As `same_axis`, but for the axes that `mixed` gives, which may be negative."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        touched = [normalize_axis(each, site.rank(0)) for each in mixed(site)]
        return None if position or axis in touched else axis

    return rule


off_axis = same_axis_except(lambda site: [site["axis"]])

UNARY: Rules = {"shape": like_input, "rows": same_axis}
BROADCASTING: Rules = {"shape": broadcast_inputs, "rows": broadcasting}


def each_element(function: Callable[..., Dim]) -> ValuesRule:
    """Apply a function of dimensions to the inputs' elements, broadcast together."""

    def rule(site: Site) -> Array:
        operands = [site.elements(position) for position in site.given]
        if any(operand.dtype.kind not in "iubO" for operand in operands):
            raise Unknown
        on_dimensions = np.frompyfunc(
            lambda *elements: function(*(e if isinstance(e, Expr) else int(e) for e in elements)),
            len(operands),
            1,
        )
        return np.asarray(on_dimensions(*operands), object)

    return rule


def moves_elements(site: Site) -> Any:
    """The values rule of operators that rearrange their first input without reading it."""
    settings = (site.array(p) if site.has(p) else None for p in range(1, len(site.node.inputs)))
    return site.function()(site.elements(0), *settings)


def keeps_elements(site: Site) -> Array:
    """The values rule of operators that change only the shape."""
    return site.elements(0).reshape(static(site.output_shape()))


def static(shape: Shape) -> list[int]:
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) != len(shape):
        raise Unknown
    return sizes


def is_known(site: Site, position: int) -> bool:
    """Whether analysis knows an input's contents, at least symbolically."""
    return site.value(position).contents is not None


def element_count(site: Site, position: int) -> int:
    return static((dims.product(site.shape(position)),))[0]


def dims_or_none(site: Site, position: int) -> tuple[Dim | None, ...]:
    """An input's contents, or None for each element where they depend on data."""
    if is_known(site, position):
        return site.dims(position)
    count = element_count(site, position)
    if count > _MAX_SETTINGS:
        raise Unknown
    return (None,) * count


def replaced(shape: Sequence[Dim | None], axis: int, *sizes: Dim | None) -> tuple[Dim | None, ...]:
    """The shape with any number of sizes in the place of one axis."""
    axis = normalize_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_size(*sizes: Dim) -> Dim:
    """The most telling of several sizes that the operator requires to be equal."""
    return min(sizes, key=lambda size: (isinstance(size, Expr), not dims.is_determined(size)))
