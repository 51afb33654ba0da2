"""Reads a JSON document, however it was saved."""

import json
import re
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from tenserve.errors import InvalidRequest

T = TypeVar("T")

# JSON has no NaN or infinity, but Python's clients write them. While a document is taken apart
# they stand in as numbers that are well formed and that no type can hold.
_STAND_INS = {b"NaN": b"2E+0099999", b"Infinity": b"1E+0099999"}
_STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|Infinity', re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_SLICE = 2**20


def read_json(body: bytes, message: type[T], max_depth: int = 64) -> T:
    """`body` as a `message`. It may be UTF-16, start with a byte-order mark, or hold NaN."""
    decoder = _decoder(cast(type, message))
    try:
        if not body.startswith(b'{"'):
            body = as_utf8(body)
        if body.count(b"[") + body.count(b"{") > max_depth and _nests_deeper(body, max_depth):
            raise InvalidRequest(f"the JSON is nested more than {max_depth} levels deep")
        try:
            return cast(T, decoder.decode(body))
        except msgspec.DecodeError:
            if not any(word in body for word in _STAND_INS):
                raise
        masked = _STRING_OR_NON_FINITE.sub(lambda word: _STAND_INS.get(word[0], word[0]), body)
        return cast(T, decoder.decode(masked))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the request has the wrong form: {str(error)[:300]}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = error if body.strip() else "it is empty"
        raise InvalidRequest(f"the request is not valid JSON: {cause}") from None


def as_utf8(text: bytes) -> bytes:
    encoding = json.detect_encoding(text)
    return text if encoding == "utf-8" else text.decode(encoding).encode()


def with_non_finite(text: bytes) -> bytes:
    """Part of a document from `read_json`, with NaN and infinity spelled as they came."""
    for word, stand_in in _STAND_INS.items():
        text = text.replace(stand_in, word)
    return text


@cache
def _decoder(message: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(message)


def _nests_deeper(body: bytes, limit: int) -> bool:
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(body.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, in_string = 0, False
    for start in range(0, len(marks), _SLICE):
        part = marks[start : start + _SLICE]
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        depths = np.cumsum(_DEPTH_STEP[part] * ~quoted) + depth
        if depths.max() > limit:
            return True
        depth, in_string = depths[-1], quoted[-1]
    return False
