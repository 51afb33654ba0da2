"""Joining, splitting and repeating tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, compress, pairwise

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, Node, Shape, dims
from tenserve_engine.ir.assumptions import assume_equal, assume_nonnegative
from tenserve_engine.ops.batch_rules import all_but, broadcasting_only
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.shape_rules import broadcast_shapes, computed_symbolically
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import along, mixed_types, sizes, unbroadcastable
from tenserve_engine.ops.tensor.shared_rules import (
    RulesWithValues,
    common_size,
    dims_or_none,
    is_known,
    moves_elements,
    off_axis,
    replaced,
    same_axis_except,
)


def _first_present(*lengths_and_sizes: int) -> int:
    """The size of the first part whose length is not 0, or else of the very first."""
    lengths, sizes = lengths_and_sizes[::2], lengths_and_sizes[1::2]
    return next(compress(sizes, lengths), sizes[0])


def _size_off_axis(lengths: Sequence[Dim], sizes: Sequence[Dim]) -> Dim:
    """The size that the parts share, but for those of length 0, which may have any."""
    parts = list(zip(lengths, sizes, strict=True))
    present = [size for length, size in parts if dims.is_nonnegative(length - 1)]
    if present:
        return common_size(*present)
    if assume_equal(*sizes):
        return common_size(*sizes)
    return dims.apply(_first_present, *chain.from_iterable(parts))


def concatenated_shape(shapes: Sequence[Shape | None], axis: int) -> PartialShape:
    columns = list(zip(*(shape for shape in shapes if shape is not None), strict=True))
    axis = normalize_axis(axis, len(columns))
    lengths = columns.pop(axis)
    if None in shapes and not assume_nonnegative(sum(lengths) - 1):
        return (None,) * (len(columns) + 1)
    sizes = [_size_off_axis(lengths, column) for column in columns]
    return *sizes[:axis], None if None in shapes else sum(lengths), *sizes[axis:]


def _concat_shape(site: Site) -> PartialShape:
    return concatenated_shape([site.value(position).shape for position in site.given], site["axis"])


@op("Concat", since=4, shape=_concat_shape, values=computed_symbolically(), rows=all_but("axis"))
def concat(*inputs: Array, axis: int) -> Array:
    try:
        return np.concatenate(inputs, axis, casting="no")
    except TypeError:
        raise mixed_types(*inputs) from None
    except ValueError:
        rank = inputs[0].ndim
        normalize_axis(axis, rank)
    # A part of length 0, such as a decoder's first past, need not have the others' sizes.
    present = [x for x in inputs if x.ndim != rank or x.shape[axis]] or inputs[:1]
    if len(present) < len(inputs) and all(x.ndim == rank for x in present):
        return concat(*present, axis=axis)
    shapes = " and ".join(dict.fromkeys(str(list(x.shape)) for x in inputs))
    raise OperatorError(
        f"cannot join shapes {shapes} along axis {axis}: their other sizes must be equal"
    )


def _even_parts(length: Dim, count: int, *, last_may_be_short: bool) -> list[Dim]:
    if not last_may_be_short:
        return [length // count] * count
    part = (length + count - 1) // count
    return [part] * (count - 1) + [length - part * (count - 1)]


def _split_shape(site: Site) -> list[PartialShape | None]:
    shape, axis = site.shape(0), site["axis"]
    parts = dims_or_none(site, 1) if site.has(1) else site.attributes.get("split")
    uneven = site.attributes.get("num_outputs") is not None
    parts = parts or _even_parts(shape[axis], len(site.node.outputs), last_may_be_short=uneven)
    return [replaced(shape, axis, part) for part in parts]


_SPLIT: RulesWithValues = {"shape": _split_shape, "values": moves_elements, "rows": off_axis}


@op("Split", since=2, until=12, view=True, **_SPLIT)
def split_by_attribute(
    x: Array, /, *, axis: int = 0, split: Sequence[Dim] = (), output_count: int
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    parts = split or _even_parts(length, output_count, last_may_be_short=False)
    if len(parts) != output_count:
        raise OperatorError(f"split gives {len(parts)} sizes for {output_count} outputs")
    if sum(parts) != length or not all(map(dims.is_nonnegative, parts)):
        raise OperatorError(f"cannot split axis {axis} of size {length} into {list(parts)}")
    return tuple([along(x, axis, slice(*ends)) for ends in pairwise(accumulate(parts, initial=0))])


def _check_output_count(node: Node) -> None:
    count = node.attributes.get("num_outputs")
    if count is not None and node.input(1) is not None:
        raise OperatorError("split and num_outputs are both given; keep one")
    if count not in (None, len(node.outputs)):
        raise OperatorError(f"num_outputs is {count}, but there are {len(node.outputs)}")


@op("Split", since=13, view=True, check=_check_output_count, **_SPLIT)
def split(
    x: Array,
    parts: Array | None = None,
    /,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    lengths: Sequence[Dim] = () if parts is None else sizes(parts, "split")
    if num_outputs is not None:
        length = x.shape[normalize_axis(axis, x.ndim)]
        lengths = _even_parts(length, num_outputs, last_may_be_short=True)
    return split_by_attribute(x, axis=axis, split=lengths, output_count=output_count)


def _expand_shape(site: Site) -> PartialShape:
    shape = site.shape(0)
    if is_known(site, 1):
        return broadcast_shapes(shape, site.dims(1))
    count = len(dims_or_none(site, 1))
    padded = (1,) * (count - len(shape)) + shape
    return tuple(
        size if axis < len(padded) - count or (isinstance(size, int) and size != 1) else None
        for axis, size in enumerate(padded)
    )


@op(
    "Expand",
    since=8,
    shape=_expand_shape,
    values=moves_elements,
    rows=broadcasting_only(0),
    view=True,
)
def expand(x: Array, shape: Array, /) -> Array:
    wanted = sizes(shape, "the shape")
    target = list(x.shape[: max(x.ndim - len(wanted), 0)]) + wanted
    for axis, size in enumerate(x.shape, len(target) - x.ndim):
        if target[axis] == 1:
            target[axis] = size
        elif size not in (1, target[axis]):
            raise unbroadcastable(x.shape, wanted)
    count = math.prod(target)
    if count == x.size != 0:
        return x.reshape(target)
    # The view costs nothing, but whatever reads it pays for every element.
    reserve(count * x.itemsize)
    return np.broadcast_to(x, target)


def _tile_shape(site: Site) -> PartialShape:
    pairs = zip(site.shape(0), dims_or_none(site, 1), strict=True)
    return tuple(None if count is None else size * count for size, count in pairs)


def _repeated_axes(site: Site) -> list[int]:
    """An axis of size 1 is no exception: only Expand says that it is broadcast."""
    return [axis for axis, count in enumerate(site.dims(1)) if count != 1]


@op(
    "Tile", since=6, shape=_tile_shape, values=moves_elements, rows=same_axis_except(_repeated_axes)
)
def tile(x: Array, repeats: Array, /) -> Array:
    counts = sizes(repeats, "repeats")
    if len(counts) != x.ndim:
        raise OperatorError(f"repeats {counts} must have one entry per axis of {list(x.shape)}")
    reserve(x.nbytes * math.prod(counts))
    if not x.size or 0 in counts:
        return np.empty(
            [size * count for size, count in zip(x.shape, counts, strict=True)], x.dtype
        )
    return np.tile(x, counts)
