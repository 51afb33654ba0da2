"""Turns JSON into arrays: lenient about form, strict about values.

Numbers are read a slice at a time into an array of their final type, so that a large tensor
neither multiplies in memory nor holds the interpreter's lock for long.
"""

import json
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import BOOL, TEXT, Array, DType, datatype_of, integer_range
from tenserve.wire.documents import INFINITY, NAN, Reserve, unlimited, with_non_finite
from tenserve.wire.shapes import MAX_RANK, check_rank

_SLICE = 2**17
_LIST_BYTES = 96
_COMMA = re.compile(rb",")
_QUOTE = re.compile(rb'"')
_WHOLE = re.compile(rb"\.0+\b")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[],"'))
_FLOATS_OR_NULLS = msgspec.json.Decoder(list[float | None])
# For the types that `struct` has: a parser for lists of them, and its code, which checks the range.
_PACKINGS: dict[DType, tuple[msgspec.json.Decoder[Any], str]] = {
    BOOL: (msgspec.json.Decoder(list[bool]), "?"),
    **{np.dtype(code): (msgspec.json.Decoder(list[int]), code) for code in "bBhHiIqQ"},
    **{np.dtype(code): (msgspec.json.Decoder(list[float]), code) for code in "efd"},
}


def read_array(
    name: str, text: bytes | memoryview, dtype: DType, reserve: Reserve = unlimited
) -> Array:
    """The JSON value `text`, a part of a document from `read_json`, shaped as it is nested."""
    if text[0] != ord("["):
        return read_array(name, b"[%b]" % bytes(text), dtype, reserve).reshape(())
    if dtype == TEXT:
        return _read_strings(name, text, reserve)
    is_small = len(text) <= _SLICE
    if is_small:
        text = bytes(text)
        if (flat := _packed(text, dtype)) is not None:
            reserve(flat.nbytes)
            return flat
        punctuation = text.translate(None, _NOT_PUNCTUATION)
    else:
        punctuation = b"".join(part.translate(None, _NOT_PUNCTUATION) for part in _slices(text))
    if b'"' in punctuation:
        raise _text_for_number(name, text, dtype)
    count = punctuation.count(b",") + 1
    reserve(count * dtype.itemsize)
    shape = (count,) if len(punctuation) == count + 1 else _nested_shape(name, punctuation)
    del punctuation
    if not any(part.strip(b"[], \t\r\n") for part in _slices(text)):
        return np.empty((*shape[:-1], 0), dtype)
    if is_small:
        return _read_slice(name, bytes(text), count, dtype).reshape(shape)
    array, end = np.empty(count, dtype), 0
    for part in _slices(text):
        reserve(0)
        start, end = end, end + part.rstrip(b",").count(b",") + 1
        array[start:end] = _read_slice(name, part.rstrip(b","), end - start, dtype)
    return array.reshape(shape)


def _slices(text: bytes | memoryview) -> Iterator[bytes]:
    """The text in parts, each but the last ending in a comma."""
    start = 0
    while len(text) - start > _SLICE and (comma := _COMMA.search(text, start + _SLICE)):
        yield bytes(text[start : comma.end()])
        start = comma.end()
    yield bytes(text[start:])


def _nested_shape(name: str, punctuation: bytes) -> tuple[int, ...]:
    """Take each size from the first list of its depth, and require all punctuation to agree."""
    head = punctuation[:1024]
    rank = len(head) - len(head.lstrip(b"["))
    check_rank(name, rank)
    shape: list[int] = []
    item = b""
    for depth in range(1, rank + 1):
        length = punctuation.find(b"]" * depth) + depth - (rank - depth)
        size = (length - 1) // (len(item) + 1)
        item = b"[%b%b]" % ((item + b",") * (size - 1), item)
        shape.insert(0, size)
    if item != punctuation:
        raise _ragged(name)
    return tuple(shape)


def _read_slice(name: str, part: bytes, count: int, dtype: DType) -> Array:
    """Read `count` values, by a quick parser if one can, or else by one that names the fault."""
    text = b"[%b]" % part.translate(None, b"[]")
    if (values := _packed(text, dtype)) is not None and len(values) == count:
        return values
    wide = _widest(dtype)
    values = _non_finite(text) if wide.kind == "f" else _packed(_WHOLE.sub(b"", text), wide)
    if values is None:
        values = np.array([_checked(name, item, dtype) for item in _items(name, text)], wide)
    if len(values) != count:
        raise _ragged(name)
    return values if dtype == wide else narrowed(name, values, dtype)


def _packed(text: bytes, dtype: DType) -> Array | None:
    """A flat list of plain values that the type holds, or None for anything else."""
    if dtype not in _PACKINGS:
        return None
    decoder, code = _PACKINGS[dtype]
    try:
        items = decoder.decode(text)
        return np.frombuffer(struct.pack(f"={len(items)}{code}", *items), dtype)
    except (ValueError, OverflowError, struct.error):
        return None


def _non_finite(text: bytes) -> Array | None:
    """Floats among which are NaN or infinity. Those are read as null, and then told apart."""
    if b"null" in text:
        return None
    with suppress(ValueError, OverflowError):
        text = text.replace(NAN, b"null")
        signs = text.replace(b"-" + INFINITY, b"-1").replace(INFINITY, b"1")
        values = np.array(_FLOATS_OR_NULLS.decode(signs), np.float64)
        if INFINITY in text:
            gaps = text.replace(b"-" + INFINITY, b"null").replace(INFINITY, b"null")
            values[np.isnan(np.array(_FLOATS_OR_NULLS.decode(gaps), np.float64))] *= np.inf
        return values
    return None


@cache
def _widest(dtype: DType) -> DType:
    """A type that holds every value of `dtype`."""
    if (allowed := integer_range(dtype)) is None:
        return BOOL if dtype == BOOL else np.dtype(np.float64)
    return np.dtype(np.int64 if allowed.start else np.uint64)


def narrowed(name: str, values: Array, dtype: DType) -> Array:
    """The values in a narrower type, which must hold them all."""
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    changed = (
        narrow != values if integer_range(dtype) else np.isfinite(values) != np.isfinite(narrow)
    )
    if changed.any():
        raise _out_of_range(name, dtype, values[changed][0])
    return narrow


def _items(name: str, text: bytes) -> list[Any]:
    try:
        items: list[Any] = json.loads(with_non_finite(text), parse_float=Decimal)
    except json.JSONDecodeError:
        raise _ragged(name) from None
    except (ValueError, ArithmeticError):
        raise InvalidRequest(f"input {name!r} holds a number that no type can hold") from None
    return items


def _checked(name: str, item: Any, dtype: DType) -> int | float:
    if (dtype == BOOL) != isinstance(item, bool) or item is None or isinstance(item, dict):
        raise _wrong_value(name, dtype, item if isinstance(item, Decimal) else json.dumps(item))
    allowed = integer_range(dtype)
    if allowed is None:
        if isinstance(item, float) or math.isfinite(Decimal(item)):
            return float(item)
    elif isinstance(item, float):
        raise _wrong_value(name, dtype, json.dumps(item))
    elif allowed.start <= item < allowed.stop:
        if item != int(item):
            raise _wrong_value(name, dtype, f"a fraction, {item}")
        return int(item)
    raise _out_of_range(name, dtype, item)


def _read_strings(name: str, text: bytes | memoryview, reserve: Reserve) -> Array:
    """Text as an array. `read_json` has reserved for each string, but not for its characters."""
    size = 0
    for part in _slices(text):
        # One wide character makes a whole string wide.
        width = 1 if part.isascii() and b"\\u" not in part else 4
        size += width * len(part) + _LIST_BYTES * part.count(b"[") + 24 * part.count(b",")
    reserve(size)
    try:
        level = [msgspec.json.decode(text)]
    except (msgspec.DecodeError, UnicodeError):
        raise _wrong_value(name, TEXT, "something other than UTF-8 text") from None
    shape: list[int] = []
    while level and isinstance(level[0], list) and len(shape) < MAX_RANK:
        shape.append(len(level[0]))
        if not all(isinstance(row, list) and len(row) == shape[-1] for row in level):
            raise _ragged(name)
        level = [item for row in level for item in row]
    for item in level:
        if not isinstance(item, str):
            raise _ragged(name) if isinstance(item, list) else _wrong_value(name, TEXT, item)
    return np.array(level, TEXT).reshape(shape)


def _text_for_number(name: str, text: bytes | memoryview, dtype: DType) -> InvalidRequest:
    quote = _QUOTE.search(text)
    start = quote.start() if quote else 0
    found = b'"%b"' % bytes(text[start + 1 : start + 40]).partition(b'"')[0]
    in_object = bytes(text[max(start - 1024, 0) : start]).rstrip().endswith(b"{")
    what = "an object" if in_object else f"text, {found.decode(errors='replace')}"
    return _wrong_value(name, dtype, what)


def _ragged(name: str) -> InvalidRequest:
    return InvalidRequest(f"input {name!r} is ragged: lists of one depth must have one length")


def _wrong_value(name: str, dtype: DType, found: object) -> InvalidRequest:
    wanted = {BOOL: "true or false", TEXT: "strings"}.get(dtype, "numbers")
    wanted = "integers" if integer_range(dtype) else wanted
    return InvalidRequest(
        f"input {name!r} is {datatype_of(dtype)} and must hold {wanted}, but got {found!s:.60}"
    )


def _out_of_range(name: str, dtype: DType, value: object) -> InvalidRequest:
    return InvalidRequest(
        f"input {name!r} is {datatype_of(dtype)}, which cannot hold {value!s:.60}"
    )
