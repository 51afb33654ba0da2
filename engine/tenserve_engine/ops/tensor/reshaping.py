"""Operators that read or change a shape and leave the elements in order."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, Expr, Shape, dims
from tenserve_engine.ir.assumptions import assume_nonnegative
from tenserve_engine.ops.batch_rules import in_element_order
from tenserve_engine.ops.registry import PartialShape, ShapeRule, op
from tenserve_engine.ops.site import Site, Unknown, normalize_axis
from tenserve_engine.ops.tensor.operands import distinct_axes, integers
from tenserve_engine.ops.tensor.shared_rules import (
    RulesWithValues,
    dims_or_none,
    element_count,
    is_known,
    keeps_elements,
    same_axis,
    static,
)

_Size = TypeVar("_Size")


def _reshapes(shape: ShapeRule) -> RulesWithValues:
    return {"shape": shape, "values": keeps_elements, "rows": in_element_order}


@op(
    "Identity",
    types=lambda site: [site.value(0).type],
    values=lambda site: site.elements(0),
    rows=same_axis,
)
def identity(x: Any, /) -> Any:
    return x


def _reported_sizes(site: Site) -> Shape:
    return site.shape(0)[site["start"] : site["end"]]


def _shape_of_shape(site: Site) -> PartialShape:
    return (None if site.value(0).shape is None else len(_reported_sizes(site)),)


@op(
    "Shape",
    shape=_shape_of_shape,
    values=lambda site: np.array(_reported_sizes(site), object),
    reads_only_shapes=True,
)
def shape_of(x: Array, /, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op(
    "Size",
    shape=lambda site: (),
    values=lambda site: np.array(dims.product(site.shape(0))),
    reads_only_shapes=True,
)
def size_of(x: Array, /) -> Array:
    return np.array(x.size, np.int64)


def _resolve(shape: Sequence[int], target: Sequence[int], allowzero: int) -> list[int]:
    """The sizes that a Reshape's target stands for."""

    def refusal(reason: str) -> OperatorError:
        return OperatorError(f"cannot reshape {list(shape)} to {list(target)}: {reason}")

    if min(target, default=0) < -1 or target.count(-1) > 1:
        raise refusal("only one size may be negative, and it must be -1")
    if not allowzero and 0 in target[len(shape) :]:
        raise refusal("a 0 copies the input's size, and the input has no such axis")
    sizes = [size if size or allowzero else shape[axis] for axis, size in enumerate(target)]
    count = math.prod(shape)
    if -1 in sizes:
        known = -math.prod(sizes)
        # Zeros on both sides cancel, so that an empty batch keeps its other sizes.
        whole, part = (
            (count, known) if known else (_nonzero_product(shape), -_nonzero_product(sizes))
        )
        sizes[sizes.index(-1)] = whole // part
    if math.prod(sizes) != count:
        raise refusal(f"the input's {count} elements do not fill that shape exactly")
    return sizes


def _nonzero_product(sizes: Sequence[int]) -> int:
    return math.prod(filter(None, sizes))


def _resolved_size(axis: int, allowzero: int, rank: int, *sizes: int) -> int:
    return _resolve(sizes[:rank], sizes[rank:], allowzero)[axis]


def _size_or_copy(size: int, copied: int) -> int:
    return size or copied


def _reshape_shape(site: Site) -> PartialShape:
    if site.has(1) and not is_known(site, 1):
        return dims_or_none(site, 1)
    target = site.dims(1) if site.has(1) else site["shape"]
    shape, allowzero = site.value(0).shape, site.attributes.get("allowzero", 0)
    if shape is None:
        return tuple(size if dims.is_nonnegative(size + allowzero - 1) else None for size in target)
    if not dims.symbols_of(*shape, *target):
        return tuple(_resolve(static(shape), static(target), allowzero))
    count = dims.product(shape)

    def exactly(axis: int) -> Dim:
        return dims.apply(_resolved_size, axis, allowzero, len(shape), *shape, *target)

    def resolved(axis: int, size: Dim) -> Dim:
        copies = not allowzero and axis < len(shape)
        if not isinstance(size, Expr):
            return shape[axis] if size == 0 and copies else size
        # A factor of the element count is not -1.
        is_factor = count // size * size == count
        if not is_factor and not dims.is_nonnegative(size):
            return exactly(axis)
        if not copies or size == shape[axis] or dims.is_nonnegative(size - 1):
            return size
        # Such a size is 0 only for an empty input, which is rare enough to assume away.
        is_input_size = is_factor or any(
            isinstance(d, Expr) and dims.broadcast(d, size) == d for d in shape
        )
        if is_input_size and assume_nonnegative(size - 1):
            return size
        return dims.apply(_size_or_copy, size, shape[axis])

    sizes = [resolved(axis, size) for axis, size in enumerate(target)]
    if -1 in sizes:
        axis = sizes.index(-1)
        remaining = _remaining_size(shape, sizes[:axis] + sizes[axis + 1 :])
        sizes[axis] = exactly(axis) if remaining is None else remaining
    return tuple(sizes)


def _remaining_size(shape: Shape, known: Sequence[Dim]) -> Dim | None:
    """The element count over the known sizes, or None if that could be 0 over 0."""
    factors, divisors = list(shape), []
    for size in known:
        if size in factors:
            factors.remove(size)
        else:
            divisors.append(size)
    # Where every open size cancels, so does every zero.
    all_cancel = not dims.symbols_of(*factors, *divisors) and 0 not in factors
    if not all_cancel and not assume_nonnegative(*(size - 1 for size in known)):
        return None
    return dims.product(factors) // dims.product(divisors)


@op("Reshape", since=5, **_reshapes(_reshape_shape))
def reshape(x: Array, shape: Array, /, *, allowzero: int = 0) -> Array:
    target = integers(shape, "the shape")
    # numpy reads any negative size as -1, and 0 as itself.
    if 0 not in target and min(target, default=0) >= -1:
        try:
            return x.reshape(target)
        except ValueError:
            pass
    return x.reshape(_resolve(x.shape, target, allowzero))


@op("Reshape", until=4, **_reshapes(_reshape_shape))
def reshape_by_attribute(
    x: Array, /, *, shape: Sequence[int], consumed_inputs: Sequence[int] = ()
) -> Array:
    """`consumed_inputs` was a hint about memory."""
    return x.reshape(_resolve(x.shape, shape, 0))


def _flattened(shape: Shape, axis: int) -> Shape:
    if not -len(shape) <= axis <= len(shape):
        raise OperatorError(f"axis {axis} is outside a tensor of rank {len(shape)}")
    return dims.product(shape[:axis]), dims.product(shape[axis:])


def _flatten_shape(site: Site) -> PartialShape:
    shape = site.value(0).shape
    return (None, None) if shape is None else _flattened(shape, site["axis"])


@op("Flatten", **_reshapes(_flatten_shape))
def flatten(x: Array, /, *, axis: int = 1) -> Array:
    return x.reshape(static(_flattened(x.shape, axis)))


def _named_axes(site: Site) -> Sequence[int] | None:
    return site.ints(1) if site.has(1) else site.attributes.get("axes")


def _squeeze_shape(site: Site) -> PartialShape:
    shape = site.shape(0)
    if site.has(1) and not is_known(site, 1) and (count := element_count(site, 1)):
        return (None,) * (len(shape) - count)
    axes = _named_axes(site)
    if not axes:
        return tuple(size for size in static(shape) if size != 1)
    dropped = {normalize_axis(axis, len(shape)) for axis in axes}
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@op("Squeeze", until=12, view=True, **_reshapes(_squeeze_shape))
def squeeze_by_attribute(x: Array, /, *, axes: Sequence[int] = ()) -> Array:
    try:
        return x.squeeze(tuple(axes) or None)
    except ValueError:
        distinct = {normalize_axis(axis, x.ndim) for axis in axes}
    if any(x.shape[axis] != 1 for axis in distinct):
        raise OperatorError(
            f"cannot squeeze axes {list(axes)} of shape {list(x.shape)}: each must have size 1"
        )
    return x.squeeze(tuple(distinct))


@op("Squeeze", since=13, view=True, **_reshapes(_squeeze_shape))
def squeeze(x: Array, axes: Array | None = None, /) -> Array:
    return squeeze_by_attribute(x, axes=() if axes is None else integers(axes, "axes"))


def _with_ones(shape: Sequence[_Size], axes: Sequence[int]) -> list[_Size | int]:
    sizes: list[_Size | int] = list(shape)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes))):
        sizes.insert(axis, 1)
    return sizes


def _unsqueeze_shape(site: Site) -> PartialShape:
    if site.has(1) and not is_known(site, 1):
        return (None,) * site.rank(0) + dims_or_none(site, 1)
    axes = _named_axes(site)
    if axes is None:
        raise Unknown
    return tuple(_with_ones(site.shape(0), axes))


@op("Unsqueeze", until=12, view=True, **_reshapes(_unsqueeze_shape))
def unsqueeze_by_attribute(x: Array, /, *, axes: Sequence[int]) -> Array:
    if len(axes) == 1 and 0 <= axes[0] <= x.ndim:
        return x.reshape(*x.shape[: axes[0]], 1, *x.shape[axes[0] :])
    return x.reshape(_with_ones(x.shape, axes))


@op("Unsqueeze", since=13, view=True, **_reshapes(_unsqueeze_shape))
def unsqueeze(x: Array, axes: Array, /) -> Array:
    return unsqueeze_by_attribute(x, axes=integers(axes, "axes"))
