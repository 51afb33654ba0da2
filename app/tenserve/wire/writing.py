"""Writes JSON straight from arrays. NaN and infinity are spelled as Python spells them."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import TEXT, Array, integer_range

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_SLICE = 2**16


def write_json(document: Any, *, large: bool = False) -> bytes:
    """With `large`, arrays are written a slice at a time, which lets other threads run."""
    if not large:
        text = _dumps(document)
        # orjson writes null for NaN and infinity.
        if b"null" not in text:
            return text
    return _dumps(_with_fragments(document))


def _dumps(document: Any) -> bytes:
    try:
        return orjson.dumps(document, _simplified, _OPTIONS)
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"the answer has no JSON form: {error.__cause__ or error}") from None


def _simplified(value: Any) -> Any:
    """What orjson can write, for an array or a scalar that it cannot."""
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


def _with_fragments(value: Any) -> Any:
    match value:
        case Mapping():
            return {key: _with_fragments(item) for key, item in value.items()}
        case list() | tuple():
            return [_with_fragments(item) for item in value]
        case np.ndarray() | np.generic():
            return orjson.Fragment(_array_text(np.asarray(value)))
        case float() if not math.isfinite(value):
            return orjson.Fragment(json.dumps(value))
    return value


def _array_text(array: Array) -> bytes:
    if array.size > _SLICE:
        step = _SLICE * len(array) // array.size
        if step:
            parts = (_array_text(array[i : i + step])[1:-1] for i in range(0, len(array), step))
        else:
            parts = (_array_text(row) for row in array)
        return b"[%b]" % b",".join(parts)
    text = _dumps(array)
    if array.dtype == TEXT or b"null" not in text:
        return text
    words = json.dumps(array[~np.isfinite(array)].tolist()).encode()[1:-1].split(b", ")
    return text.replace(b"null", b"%b") % tuple(words)
