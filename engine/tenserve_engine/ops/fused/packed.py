"""The operators of a packed pass, in which several requests' tokens lie along one axis.

A value in such a pass is either packed or a list with one item for each request. `sizes` has a
line for each request: its number of rows, and the length of each row.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, UINT8
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.fused.transformer import attention
from tenserve_engine.ops.nn.quantized.linear import dynamic_quantize_linear
from tenserve_engine.ops.registry import FUSED, Body, PartialShape, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site

PACKING_OPERATORS = frozenset(
    {"DynamicQuantizeSpans", "ForEachRequest", "PackedAttention", "RequestSpans"}
    | {"PackRequests", "UnpackRequests"}
)

# Python's overhead for each request matters only for small values, so only those are cached.
_LARGEST_REMEMBERED_BYTES = 2**17
_MOST_REMEMBERED_BYTES = 2**24
_ENTRY_BYTES = 2**10


class Axes(NamedTuple):
    """Where one request's value has its rows and its length.

    Packing moves all of them onto one axis, the last that is named, and leaves size 1 on the
    others. An axis that is named twice holds rows × length.
    """

    rows: int | None
    """None if all rows share the value."""
    lengths: tuple[int, ...] = ()
    """No axes for a value of each row, one for a value of each token, two for each token pair."""

    @property
    def named(self) -> tuple[int, ...]:
        rows = () if self.rows is None else (self.rows,)
        return tuple(dict.fromkeys((*rows, *self.lengths)))

    def shape_of(self, shape: Sequence[Any], rows: Any, length: Any) -> tuple[Any, ...]:
        """`shape`, with these sizes on the named axes."""
        sized = list(shape)
        for axis in self.lengths:
            sized[axis] = length
        if self.rows is not None:
            sized[self.rows] = rows * length if self.rows in self.lengths else rows
        return tuple(sized)


@op("PackRequests", domain=FUSED)
def pack(items: list[Array], sizes: Array, /, *, axes: Axes) -> Array:
    """The requests' values, row after row on one axis. Size 1 on a named axis is broadcast."""
    named, parts = axes.named, []
    for item, (rows, length) in zip(items, sizes.tolist(), strict=True):
        shape = axes.shape_of(item.shape, rows, length)
        if item.shape != shape:
            item = _broadcast(item, shape)
        if len(named) > 2 or (rows > 1 and len(named) > 1):
            reserve(item.nbytes)
            item = _merged(item, named)
        parts += [item] * (rows if axes.rows is None else 1)
    reserve(sum([part.nbytes for part in parts]))
    return np.concatenate(parts, named[-1])


def _broadcast(item: Array, shape: tuple[int, ...]) -> Array:
    if any(own not in (1, size) for own, size in zip(item.shape, shape, strict=True)):
        raise OperatorError(f"shapes {list(item.shape)} and {list(shape)} do not broadcast")
    return np.broadcast_to(item, shape)


def _merged(item: Array, named: tuple[int, ...]) -> Array:
    ends = range(-len(named), 0)
    moved = np.moveaxis(item, named, ends)
    count = math.prod(moved.shape[ends[0] :])
    flat = moved.reshape(*moved.shape[: ends[0]], *[1] * (len(named) - 1), count)
    return np.moveaxis(flat, ends, named)


@op("UnpackRequests", domain=FUSED)
def unpack(packed: Array, sizes: Array, /, *, axes: Axes) -> list[Array]:
    """Each request's part of a value of each row or token, as a view."""
    *others, axis = named = axes.named
    before, items, stop = (slice(None),) * axis, [], 0
    for rows, length in sizes.tolist():
        start, stop = stop, stop + rows * length ** len(axes.lengths)
        item = packed[(*before, slice(start, stop))]
        if rows > 1 and others:
            moved = np.moveaxis(item, named, (-2, -1))
            item = np.moveaxis(moved.reshape(*moved.shape[:-2], rows, length), (-2, -1), named)
        items.append(item)
    if stop != packed.shape[axis]:
        raise RuntimeError(f"a packed value has {packed.shape[axis]} entries, not {stop}")
    return items


class Memo:
    """The results of a body that reads only the shapes of its inputs, up to a number of bytes."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], list[Array]] = {}
        self._bytes = 0

    def call(self, body: Body, inputs: Sequence[Array]) -> list[Array]:
        key = tuple([x.shape for x in inputs])
        if (known := self._results.get(key)) is not None:
            return known
        results = body(*inputs)
        size = _ENTRY_BYTES + sum(result.nbytes for result in results)
        if size <= min(_LARGEST_REMEMBERED_BYTES, _MOST_REMEMBERED_BYTES - self._bytes):
            results = [result.copy() for result in results]
            for result in results:
                result.setflags(write=False)
            self._bytes += size
            self._results[key] = results
        return results


@op("ForEachRequest", domain=FUSED)
def for_each_request(
    sizes: Array, /, *lists: list[Any], body: Body, memo: Memo | None = None
) -> tuple[list[Any], ...]:
    """Run `body` on each request's items, as the request would alone."""
    answers, held = [], 0
    for _, *inputs in zip(range(len(sizes)), *lists, strict=True):
        answers.append(body(*inputs) if memo is None else memo.call(body, inputs))
        held += sum([getattr(result, "nbytes", 0) for result in answers[-1]])
        reserve(held)
    return tuple(map(list, zip(*answers, strict=True)))


def spans_of(lengths: Array) -> Array:
    """For each entry of runs of these lengths, laid end to end: where its run starts and stops."""
    stops = lengths.cumsum()
    return np.stack([stops - lengths, stops], 1).repeat(lengths, 0)


def sequences_of(sizes: Array) -> Array:
    """For each token: where its row's tokens start and stop, and where its own pairs start.

    Its shape shows only the number of tokens, so that one plan serves any lengths with that sum.
    """
    lengths = sizes[:, 1].repeat(sizes[:, 0])
    pairs = lengths.repeat(lengths)
    return np.column_stack([spans_of(lengths), pairs.cumsum() - pairs])


@op("RequestSpans", domain=FUSED)
def request_spans(sizes: Array, /, *, of_tokens: bool) -> Array:
    """For each token, or else each row: where those of its request start and stop."""
    return spans_of(sizes.prod(1) if of_tokens else sizes[:, 0])


def _runs(spans: Array) -> Iterator[slice]:
    start = 0
    while start < len(spans):
        stop = int(spans[start, 1])
        yield slice(start, stop)
        start = stop


def _packed_attention_shape(site: Site) -> PartialShape:
    return *site.shape(0)[:-1], site.shape(2)[-1]


@op("PackedAttention", domain=FUSED, shape=_packed_attention_shape, dtype=input_dtype)
def packed_attention(
    query: Array,
    keys: Array,
    values: Array,
    sequences: Array,
    mask: Array | None = None,
    /,
    *,
    by_pair: bool = False,
    **attributes: Any,
) -> Array:
    """The fused `Attention` within each of the sequences that `sequences_of` describes.

    The operands are [1, head, token, depth], with `keys` transposed. The mask is [1, head or 1,
    1, count], with a term for each key or, if `by_pair`, for each query and key of a sequence.
    """
    parts = []
    for run in _runs(sequences):
        own, length = None if mask is None else mask[..., run], run.stop - run.start
        if mask is not None and by_pair:
            first = sequences[run.start, 2]
            own = mask[..., first : first + length**2].reshape(1, -1, length, length)
        operands = query[:, :, run], keys[..., run], values[:, :, run], own
        parts.append(attention(*operands, **attributes))
    return np.concatenate(parts, 2)


def _quantized_shapes(site: Site) -> list[PartialShape | None]:
    each_row = *site.shape(0)[:-1], 1
    return [site.shape(0), each_row, each_row]


@op(
    "DynamicQuantizeSpans",
    domain=FUSED,
    shape=_quantized_shapes,
    dtype=lambda _: [UINT8, FLOAT32, UINT8],
)
def dynamic_quantize_spans(x: Array, spans: Array, /) -> tuple[Array, Array, Array]:
    """`DynamicQuantizeLinear` of each span of `x`, which is seen as [len(spans), -1].

    Line i of `spans` says where the span that holds slice i starts and stops. The scale and the
    zero point are repeated for each vector along the last axis.
    """
    slices, each_row = x.reshape(len(spans), -1), (*x.shape[:-1], 1)
    levels = np.empty(slices.shape, np.uint8)
    scale, zero_point = np.empty(each_row, np.float32), np.empty(each_row, np.uint8)
    scales, zero_points = scale.reshape(len(spans), -1), zero_point.reshape(len(spans), -1)
    for run in _runs(spans):
        levels[run], scales[run], zero_points[run] = dynamic_quantize_linear(slices[run])
    return levels.reshape(x.shape), scale, zero_point
