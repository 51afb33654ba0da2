"""Turns JSON into arrays: lenient about form, strict about values.

Numbers go from text to a buffer without becoming Python objects, a slice at a time, so that a
large tensor neither multiplies in memory nor holds the interpreter's lock for long.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
import numpy as np
import simdjson

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import BOOL, TEXT, Array, DType, datatype_of, integer_range
from tenserve.wire.documents import with_non_finite

_SLICE = 2**20
_MAX_RANK = 32
_WHOLE = re.compile(rb"\.0+\b")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def read_array(name: str, text: bytes, dtype: DType) -> Array:
    """The JSON value `text`, a part of a document from `read_json`, shaped as it is nested."""
    if not text.startswith(b"["):
        return read_array(name, b"[%b]" % text, dtype).reshape(())
    if dtype == TEXT:
        return _read_strings(name, text)
    if b'"' in text:
        start = text.index(b'"')
        found = text[start : text.index(b'"', start + 1) + 1][:40].decode(errors="replace")
        raise _wrong_value(name, dtype, "an object" if b"{" in text[:start] else f"text, {found}")
    if text.find(b"[", 1) < 0:
        return _read_flat(name, text, dtype)
    shape = _nested_shape(name, text)
    elements = text.translate(None, b"[]")
    if not elements.strip(b", \t\r\n"):
        return np.empty((*shape[:-1], 0), dtype)
    flat = _read_flat(name, b"[%b]" % elements, dtype)
    if flat.size != math.prod(shape):
        raise _ragged(name)
    return flat.reshape(shape)


def _nested_shape(name: str, text: bytes) -> tuple[int, ...]:
    """Take each size from the first list of its depth, and require all punctuation to agree."""
    punctuation = text.translate(None, _NOT_PUNCTUATION)
    rank = len(punctuation) - len(punctuation.lstrip(b"["))
    if rank > _MAX_RANK:
        raise InvalidRequest(f"input {name!r} has {rank} dimensions; the most is {_MAX_RANK}")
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


def _read_flat(name: str, text: bytes, dtype: DType) -> Array:
    if len(text) <= _SLICE:
        return _read_slice(name, text, dtype)
    return np.concatenate([_read_slice(name, part, dtype) for part in _slices(text)])


def _slices(text: bytes) -> Iterator[bytes]:
    start = 1
    while (comma := text.find(b",", start + _SLICE)) > 0:
        yield b"[%b]" % text[start:comma]
        start = comma + 1
    yield b"[" + text[start:]


def _read_slice(name: str, text: bytes, dtype: DType) -> Array:
    """Quick readings take what is surely right; the last takes the rest, or finds the fault."""
    wide, code = _widest(dtype)
    if dtype == BOOL:
        with suppress(ValueError):
            return np.array(msgspec.json.decode(text, type=list[bool]), BOOL)
        values = None
    elif (values := _numbers(text, wide, code)) is None:
        values = _non_finite(text) if code == "d" else _numbers(_WHOLE.sub(b"", text), wide, code)
    if values is None:
        values = np.array([_checked(name, item, dtype) for item in _items(name, text)], wide)
    return values if dtype == wide else _narrowed(name, values, dtype)


def _numbers(text: bytes, dtype: DType, code: str) -> Array | None:
    try:
        parsed: Any = simdjson.Parser().parse(text)
        return np.frombuffer(parsed.as_buffer(of_type=code), dtype)
    except (TypeError, ValueError, RuntimeError):
        return None


def _non_finite(text: bytes) -> Array | None:
    text = with_non_finite(text)
    with suppress(ValueError, OverflowError):
        if set(map(type, items := json.loads(text))) <= {int, float}:
            values = np.array(items, np.float64)
            # Any other infinity is a number that overflowed.
            if np.isinf(values).sum() == text.count(b"Infinity"):
                return values
    return None


@cache
def _widest(dtype: DType) -> tuple[DType, str]:
    """The type of the parser's buffer, and the parser's name for it."""
    if (allowed := integer_range(dtype)) is None:
        return np.dtype(np.float64), "d"
    return (np.dtype(np.int64), "i") if allowed.start else (np.dtype(np.uint64), "u")


def _narrowed(name: str, values: Array, dtype: DType) -> Array:
    if dtype.type is np.float32:
        try:
            return _cast_or_raise(values, dtype)
        except FloatingPointError:
            pass
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    changed = (
        narrow != values if integer_range(dtype) else np.isfinite(values) != np.isfinite(narrow)
    )
    if changed.any():
        raise _out_of_range(name, dtype, values[changed][0])
    return narrow


@np.errstate(over="raise")
def _cast_or_raise(values: Array, dtype: DType) -> Array:
    """The commonest type takes no second pass: the processor notices an overflow by itself."""
    return values.astype(dtype)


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


def _read_strings(name: str, text: bytes) -> Array:
    try:
        level = [msgspec.json.decode(text)]
    except (msgspec.DecodeError, UnicodeError):
        raise _wrong_value(name, TEXT, "something other than UTF-8 text") from None
    shape: list[int] = []
    while level and isinstance(level[0], list) and len(shape) < _MAX_RANK:
        shape.append(len(level[0]))
        if not all(isinstance(row, list) and len(row) == shape[-1] for row in level):
            raise _ragged(name)
        level = [item for row in level for item in row]
    for item in level:
        if not isinstance(item, str):
            raise _ragged(name) if isinstance(item, list) else _wrong_value(name, TEXT, item)
    return np.array(level, TEXT).reshape(shape)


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
