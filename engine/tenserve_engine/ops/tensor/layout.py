"""Operators that move elements between axes or along them."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Node, Shape, dtypes
from tenserve_engine.ops.batch_rules import first_axis
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    Positive,
    integer,
    require_choice,
    require_min_rank,
    require_rank,
    sizes,
)
from tenserve_engine.ops.tensor.shared_rules import moves_elements, same_axis_except

_WORTH_INTERLEAVING = 1024


def _permutation(site: Site) -> list[int]:
    rank = site.rank(0)
    return [axis % rank for axis in site["perm"] or reversed(range(rank))]


def _require_permutation(name: str, axes: Sequence[int]) -> None:
    rank = len(axes)
    if {axis % rank for axis in axes if -rank <= axis < rank} != set(range(rank)):
        raise OperatorError(f"{name} {list(axes)} must name each axis once")


@op(
    "Transpose",
    shape=lambda site: tuple(site.shape(0)[axis] for axis in _permutation(site)),
    values=moves_elements,
    rows=lambda site, position, axis: _permutation(site).index(axis),
    view=True,
)
def transpose(x: Array, /, *, perm: Annotated[Sequence[int], _require_permutation] = ()) -> Array:
    try:
        return x.transpose(perm or None)
    except ValueError:
        raise OperatorError(
            f"perm {list(perm)} must name each axis of shape {list(x.shape)} once"
        ) from None


def _depth_to_space_shape(site: Site) -> Shape:
    (batch, channels, height, width), block = site.shape(0), site["blocksize"]
    return batch, channels // block**2, height * block, width * block


@op("DepthToSpace", shape=_depth_to_space_shape, rows=first_axis)
def depth_to_space(
    x: Array, /, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR"
) -> Array:
    require_rank("the input", x, 4)
    (batch, channels, height, width), block = x.shape, blocksize
    depth, left_over = divmod(channels, block * block)
    if left_over:
        raise OperatorError(f"{channels} channels do not divide into {block}×{block} blocks")
    if mode == "DCR":
        blocks = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    shape = batch, depth, height * block, width * block
    if x.size < _WORTH_INTERLEAVING * block * block:
        return blocks.reshape(shape)
    # In one copy, numpy would start a loop for every `block` elements.
    y = np.empty(shape, x.dtype)
    for row, column in interruptible(np.ndindex(block, block)):
        y[:, :, row::block, column::block] = blocks[:, :, :, row, :, column]
    return y


def _space_to_depth_shape(site: Site) -> Shape:
    (batch, channels, height, width), block = site.shape(0), site["blocksize"]
    return batch, channels * block**2, height // block, width // block


@op("SpaceToDepth", shape=_space_to_depth_shape, rows=first_axis)
def space_to_depth(
    x: Array, /, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR"
) -> Array:
    require_rank("the input", x, 4)
    (batch, channels, height, width), block = x.shape, blocksize
    if height % block or width % block:
        raise OperatorError(f"a {height}×{width} image does not divide into {block}×{block} blocks")
    rows, columns = height // block, width // block
    blocks = x.reshape(batch, channels, rows, block, columns, block)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * block * block, rows, columns)


@op("Trilu", since=14, shape=like_input, rows=same_axis_except(lambda site: (-2, -1)))
def trilu(x: Array, k: Array | None = None, /, *, upper: int = 1) -> Array:
    require_min_rank(x, 2)
    if not x.size:
        return x
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(integer(k, "k"), -rows), columns)
    boundary = np.arange(diagonal, rows + diagonal)[:, None]
    kept = np.arange(columns) >= boundary if upper else np.arange(columns) <= boundary
    return np.where(kept, x, np.array("" if x.dtype == dtypes.STRING else 0, x.dtype))


def _reverse_sequence_rows(site: Site, position: int, axis: int) -> int | None:
    if position:
        return int(site["batch_axis"])
    return None if axis == site["time_axis"] else axis


def _check_axes(node: Node) -> None:
    axes = node.attributes.get("batch_axis", 1), node.attributes.get("time_axis", 0)
    require_choice("(batch_axis, time_axis)", axes, ((0, 1), (1, 0)))


@op("ReverseSequence", since=10, shape=like_input, rows=_reverse_sequence_rows, check=_check_axes)
def reverse_sequence(
    x: Array, sequence_lens: Array, /, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    require_min_rank(x, 2)
    batch, duration = x.shape[batch_axis], x.shape[time_axis]
    if sequence_lens.shape != (batch,):
        raise OperatorError(f"sequence_lens has shape {list(sequence_lens.shape)}, not [{batch}]")
    longest = max(sizes(sequence_lens, "sequence_lens"), default=0)
    if longest > duration:
        raise OperatorError(f"a sequence length is {longest}, but there are only {duration} steps")
    if not x.size:
        return x
    steps, lengths = np.arange(duration), sequence_lens[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    if batch_axis == 0:
        return x[np.arange(batch)[:, None], sources]
    return x[sources.T, np.arange(batch)]
