"""Dropout, which passes its input through unless a model asks for training behaviour."""

from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import scalar
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import UNARY, same_axis


def _unchanged(x: Array, mask_dtype: Any, output_count: int) -> Array | tuple[Array, Array]:
    return x if output_count == 1 else (x, np.ones(x.shape, mask_dtype))


@op("Dropout", since=7, until=9, **UNARY)
def dropout_with_typed_mask(
    x: Array, /, *, ratio: float = 0.5, output_count: int
) -> Array | tuple[Array, Array]:
    return _unchanged(x, x.dtype, output_count)


@op("Dropout", since=10, until=11, **UNARY)
def dropout_with_boolean_mask(
    x: Array, /, *, ratio: float = 0.5, output_count: int
) -> Array | tuple[Array, Array]:
    return _unchanged(x, bool, output_count)


def _rows_unless_training(site: Site, position: int, axis: int) -> int | None:
    return None if site.has(2) and site.array(2).any() else same_axis(site, position, axis)


@op("Dropout", since=12, shape=like_input, rows=_rows_unless_training, random=True)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    /,
    *,
    seed: int | None = None,
    output_count: int,
) -> Array | tuple[Array, Array]:
    if training_mode is None or not scalar(training_mode, "training_mode"):
        return _unchanged(x, bool, output_count)
    rate = 0.5 if ratio is None else float(widened(scalar(ratio, "ratio")))
    if not 0 <= rate < 1:
        raise OperatorError(f"ratio is {rate}, but must be at least 0 and below 1")
    generator = np.random.RandomState(None if seed is None else seed % 2**32)
    mask = np.asarray(generator.random_sample(x.shape) >= rate)
    return np.asarray(widened(x) * mask / (1 - rate), x.dtype), mask
