"""Operators that stand in for shape arithmetic and for float16 storage."""

import numpy as np

from tenserve_engine.ir import Array, DType, Shape, dims
from tenserve_engine.ir.dtypes import FLOAT16
from tenserve_engine.ops.batch_rules import broadcasting
from tenserve_engine.ops.registry import FUSED, op
from tenserve_engine.ops.shape_rules import like_input


@op(
    "Dimensions",
    domain=FUSED,
    shape=lambda site: tuple(site["shape"]),
    dtype=lambda site: np.dtype(site["dtype"]),
    values=lambda site: np.array(site["elements"], object).reshape(site["shape"]),
    reads_only_shapes=True,
)
def dimensions(
    *tensors: Array,
    sources: tuple[tuple[dims.Symbol, int], ...],
    elements: Shape,
    shape: tuple[int, ...],
    dtype: DType,
) -> Array:
    """Symbolic dimensions, evaluated. Each source is a symbol and its axis in one tensor."""
    sizes = {symbol: x.shape[axis] for (symbol, axis), x in zip(sources, tensors, strict=True)}
    values = [dims.evaluate(element, sizes) for element in elements]
    return np.array(values, np.int64).astype(dtype, copy=False).reshape(shape)


@op("Narrow", domain=FUSED, shape=like_input, dtype=lambda _: FLOAT16, rows=broadcasting)
def narrow(x: Array, /) -> Array:
    """Rounding to float16 that a reader is free to skip, unlike a Cast in the file."""
    return x.astype(FLOAT16)
