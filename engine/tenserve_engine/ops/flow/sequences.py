"""Sequences, which are lists of arrays and are never changed once made."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, SequenceType, TensorType, dims, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.flow.joins import Types, either, element_of
from tenserve_engine.ops.flow.operands import (
    ARRAY_OVERHEAD,
    as_integer,
    as_sequence,
    as_tensor,
    describe,
)
from tenserve_engine.ops.registry import Body, op
from tenserve_engine.ops.site import Site, Unknown, normalize_axis
from tenserve_engine.ops.tensor.joining import concat


def _empty_type(site: Site) -> Types:
    return [SequenceType(TensorType(dtypes.from_code(site["dtype"])))]


@op("SequenceEmpty", since=11, types=_empty_type)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


def _constructed_type(site: Site) -> Types:
    return [SequenceType(either(*(value.type for value in site.node.operands)))]


@op("SequenceConstruct", since=11, types=_constructed_type)
def sequence_construct(*tensors: Array) -> list[Array]:
    _check_alike(tensors)
    return list(tensors)


def _inserted_type(site: Site) -> Types:
    return [SequenceType(either(element_of(site.value(0).type), site.value(1).type))]


@op("SequenceInsert", since=11, types=_inserted_type)
def sequence_insert(
    sequence: list[Array], tensor: Array, position: Array | None = None, /
) -> list[Array]:
    length = len(as_sequence(sequence))
    _check_alike([*sequence[:1], tensor])
    index = length if position is None else _index(position, length, last=length)
    longer = [*sequence[:index], tensor, *sequence[index:]]
    reserve(_bytes_in(longer))
    return longer


@op("SequenceAt", since=11, types=lambda site: [element_of(site.value(0).type)])
def sequence_at(sequence: list[Any], position: Array, /) -> Any:
    length = len(as_sequence(sequence))
    return sequence[_index(position, length, last=length - 1)]


@op("SequenceErase", since=11, types=lambda site: [site.value(0).type])
def sequence_erase(sequence: list[Array], position: Array | None = None, /) -> list[Array]:
    length = len(as_sequence(sequence))
    index = _index(np.array(-1) if position is None else position, length, last=length - 1)
    return sequence[:index] + sequence[index + 1 :]


@op("SequenceLength", since=11, shape=lambda site: ())
def sequence_length(sequence: list[Any], /) -> Array:
    return np.array(len(as_sequence(sequence)), np.int64)


def _split_type(site: Site) -> Types:
    whole = site.value(0)
    if whole.shape is None:
        return [SequenceType(TensorType(whole.dtype))]
    axis = normalize_axis(site["axis"], len(whole.shape))
    part = (_part_size(site, whole.shape[axis]),) if site.has(1) else (1,) * bool(site["keepdims"])
    shape = (*whole.shape[:axis], *part, *whole.shape[axis + 1 :])
    return [SequenceType(TensorType(whole.dtype, shape))]


def _part_size(site: Site, total: Dim) -> Dim:
    try:
        sizes, is_scalar = set(site.dims(1)), site.rank(1) == 0
    except Unknown:
        return dims.unknown()
    if len(sizes) != 1:
        return dims.unknown()
    (size,) = sizes
    return size if not is_scalar or total % size == 0 else dims.unknown()


@op("SplitToSequence", since=11, types=_split_type)
def split_to_sequence(
    x: Array, split: Array | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    total, before = x.shape[axis], (slice(None),) * axis
    if split is None or split.ndim == 0:
        size = 1 if split is None else as_integer(split, "split")
        if size < 1:
            raise OperatorError(f"split must be positive, not {size}")
        reserve(total // size * ARRAY_OVERHEAD)
        if split is None and not keepdims:
            slices = np.moveaxis(x, axis, 0)
            return [slices[index, ...] for index in range(total)]
        bounds = [*range(0, total, size), total]
    else:
        if split.ndim != 1 or (split < 0).any() or sum(split.tolist()) != total:
            raise OperatorError(f"split must be sizes that add up to {total}, not {split}")
        bounds = [0, *itertools.accumulate(split.tolist())]
    return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]


def _concatenated_type(site: Site) -> Types:
    element = element_of(site.value(0).type)
    if not isinstance(element, TensorType) or element.shape is None:
        return [element]
    shape, added = element.shape, bool(site["new_axis"])
    axis = normalize_axis(site["axis"], len(shape) + added)
    return [TensorType(element.dtype, (*shape[:axis], dims.unknown(), *shape[axis + 1 - added :]))]


@op("ConcatFromSequence", since=11, types=_concatenated_type)
def concat_from_sequence(sequence: list[Array], /, *, axis: int, new_axis: int = 0) -> Array:
    if not as_sequence(sequence):
        raise OperatorError("the sequence is empty, so there is nothing to concatenate")
    _check_alike(sequence)
    axis = normalize_axis(axis, sequence[0].ndim + bool(new_axis))
    reserve(_bytes_in(sequence))
    return np.stack(sequence, axis) if new_axis else concat(*sequence, axis=axis)


def _mapped_types(site: Site) -> Types:
    # An input of unknown type may be a sequence or a tensor, and its sample is as unknown.
    types = [value.type for value in site.node.operands]
    samples = [t if isinstance(t, TensorType) else element_of(t) for t in types]
    return [SequenceType(element) for element in site.infer(site["body"], samples)]


@op("SequenceMap", since=17, types=_mapped_types)
def sequence_map(
    sequence: list[Array], /, *others: Array | list[Array], body: Body, output_count: int
) -> tuple[list[Array], ...]:
    length = len(as_sequence(sequence))
    columns = [x if isinstance(x, list) else [x] * length for x in (sequence, *others)]
    if any(len(column) != length for column in columns):
        raise OperatorError(f"the sequences differ in length: {list(map(len, columns))}")
    outputs: tuple[list[Array], ...] = tuple([] for _ in range(output_count))
    held = 0
    for sample in zip(*columns, strict=True):
        for output, result in zip(outputs, body(*sample), strict=False):
            held += as_tensor(result, "each output of the body").nbytes + ARRAY_OVERHEAD
            reserve(held)
            output.append(result)
    return outputs


def _index(position: Array, length: int, *, last: int) -> int:
    index = as_integer(position, "the position")
    if not -length <= index <= last:
        raise OperatorError(f"position {index} is outside a sequence of length {length}")
    return index + length if index < 0 else index


def _check_alike(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if as_tensor(tensor, "an element of a sequence").dtype != tensors[0].dtype:
            raise OperatorError(
                f"a sequence cannot hold both {describe(tensors[0])} and {describe(tensor)}"
            )


def _bytes_in(tensors: Sequence[Array]) -> int:
    size: int = sum(map(attrgetter("nbytes"), tensors))
    return size + len(tensors) * ARRAY_OVERHEAD
