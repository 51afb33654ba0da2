"""Shape, type and value rules that many operators share."""

from functools import reduce
from itertools import zip_longest

import numpy as np

from tenserve_engine.ir import Array, DType, Shape, dims, dtypes
from tenserve_engine.ops.registry import DTypeRule, ValuesRule
from tenserve_engine.ops.site import Site


def like_input(site: Site) -> Shape:
    return site.shape(0)


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(dims.broadcast, column) for column in columns)[::-1]


def broadcast_inputs(site: Site) -> Shape:
    return broadcast_shapes(*(site.shape(position) for position in site.given))


def input_dtype(site: Site) -> DType:
    return site.dtype(0)


def dtype_attribute(name: str) -> DTypeRule:
    """The type that an attribute names or, where it is unset, that of the first input."""
    return lambda site: dtypes.from_code(site[name]) if site[name] else site.dtype(0)


def computed_symbolically(*positions: int) -> ValuesRule:
    """The operator's own function works on arrays of dimensions at these positions (or all)."""

    def rule(site: Site) -> Array:
        def operand(position: int) -> Array | None:
            if not site.has(position):
                return None
            if position in positions or not positions:
                return site.elements(position).astype(object)
            return site.array(position)

        return np.asarray(site.function()(*map(operand, range(len(site.node.inputs)))), object)

    return rule
