"""Writes JSON straight from arrays. NaN and infinity are spelled as Python spells them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np
import orjson

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import TEXT, Array, integer_range

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_SLICE = 2**14
_ITEMS_PER_SLICE = 256


def write_json(document: Any, *, large: bool = False) -> bytes:
    """A document as JSON. If `large`, arrays go a slice at a time, to let other threads run."""
    if not large:
        text = _dumps(document)
        if not _has_null(text):
            return text
    return b"".join(json_slices(document))


def json_slices(value: Any) -> Iterator[bytes]:
    """A document's text in parts, each of which is quick to make."""
    match value:
        case msgspec.Struct():
            yield from json_slices(_simplified(value))
        case Mapping() if value:
            for index, (key, item) in enumerate(value.items()):
                yield (b"," if index else b"{") + _dumps({key: 0})[1:-2]
                yield from json_slices(item)
            yield b"}"
        case list() | tuple() if value:
            yield from _list_slices(value)
        case np.ndarray() | np.generic():
            yield from _array_slices(np.asarray(value))
        case float() if not math.isfinite(value):
            yield json.dumps(value).encode()
        case _:
            yield _dumps(value)


def _list_slices(items: Sequence[Any]) -> Iterator[bytes]:
    for start in range(0, len(items), _ITEMS_PER_SLICE):
        part = items[start : start + _ITEMS_PER_SLICE]
        if not _holds_arrays(part[0]) and not _has_null(text := _dumps(part)):
            yield (b"," if start else b"[") + text[1:-1]
            continue
        for index, item in enumerate(part, start):
            yield b"," if index else b"["
            yield from json_slices(item)
    yield b"]"


def _holds_arrays(item: Any) -> bool:
    if isinstance(item, msgspec.Struct):
        item = _simplified(item)
    if isinstance(item, Mapping):
        return any(map(_holds_arrays, item.values()))
    return isinstance(item, np.ndarray | list | tuple)


def _array_slices(array: Array) -> Iterator[bytes]:
    # An empty array is still written as one empty list for each of its rows.
    size = array.size or math.prod(takewhile(bool, array.shape))
    if size <= _SLICE:
        yield _array_text(array)
        return
    step = _SLICE * len(array) // size
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        if step:
            yield _array_text(array[start : start + step])[1:-1]
        else:
            yield from _array_slices(array[start])
    yield b"]"


def _dumps(document: Any) -> bytes:
    try:
        return orjson.dumps(document, _simplified, _OPTIONS)
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"the answer has no JSON form: {error.__cause__ or error}") from None


def _has_null(text: bytes) -> bool:
    """Whether orjson may have written null, which it also does for NaN and infinity."""
    # No number has an l, and one byte is found thirty times as fast as four.
    return text.find(b"null", 0, text.rfind(b"l") + 1) >= 0


def _simplified(value: Any) -> Any:
    """What orjson can write, for a message, an array or a scalar that it cannot."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value).items()
        return {name: field for name, field in fields if field is not msgspec.UNSET}
    if isinstance(value, Mapping):
        return dict(value)
    array = np.asarray(value)
    if array.dtype.kind == "c" or not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"it holds {getattr(value, 'dtype', type(value).__name__)} values")
    if array.dtype == TEXT:
        return array.tolist()
    if not issubclass(array.dtype.type, np.number | np.bool_):
        array = array.astype(np.int8 if integer_range(array.dtype) else np.float32)
    return np.ascontiguousarray(array) if array.ndim else array[()]


def _array_text(array: Array) -> bytes:
    text = _dumps(array)
    if array.dtype == TEXT or not _has_null(text):
        return text
    words = json.dumps(array[~np.isfinite(array)].tolist()).encode()[1:-1].split(b", ")
    return text.replace(b"null", b"%b") % tuple(words)
