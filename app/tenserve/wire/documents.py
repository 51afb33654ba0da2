"""Reads a JSON document, however it was saved."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

import msgspec
import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import Array

T = TypeVar("T")

Reserve: TypeAlias = Callable[[int], None]
"""A callback for the size of each allocation, and for 0 between slices. It raises to refuse."""

# JSON has no NaN or infinity, but Python's clients write them. While a document is taken apart
# they stand in as numbers that are well formed and that no type can hold.
NAN, INFINITY = b"2E+0099999", b"1E+0099999"
_UP_TO_NON_FINITE = re.compile(
    rb'((?:"(?:[^"\\]++|\\.)*+"?|[^"NI]++)*+)([^"]{0,1000000}+[A-Za-z]*+)', re.DOTALL
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_STRUCTURE_OR_COMMA = _NOT_STRUCTURE.replace(b",", b"")
_NOT_BACKSLASH = re.compile(rb"[^\\]")
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_SLICE = 2**18
# What Python spends on each string, and each object, beyond its text.
_STRING_BYTES, _OBJECT_BYTES = 80, 160

_OTHER_FORMATS = (
    (rb"\xff\xd8\xff", "a JPEG image"),
    (rb"\x89PNG", "a PNG image"),
    (rb"GIF8[79]a", "a GIF image"),
    (rb"RIFF....WEBP", "a WebP image"),
    (rb"RIFF....WAVE", "a WAV file"),
    (rb"%PDF", "a PDF file"),
    (rb"\x93NUMPY", "a numpy file"),
    (rb"PAR1", "a Parquet file"),
    (rb"PK\x03\x04", "a zip archive, as .npz and .xlsx files are"),
    (rb"\x1f\x8b", "gzip, without Content-Encoding: gzip"),
    (rb"--[\w-]+\r\n", "a multipart form"),
    (rb"[^\s{\['][^{\[\r\n]*[,;\t]", "a table, such as CSV"),
)


def unlimited(size: int) -> None:
    """The `Reserve` of a reader that has no budget."""


def read_json(
    body: bytes, message: type[T], max_depth: int = 64, reserve: Reserve = unlimited
) -> T:
    """`body` as a `message`. It may be UTF-16, start with a byte-order mark, or hold NaN."""
    decoder = _decoder(cast(type, message))
    try:
        if not body.startswith(b'{"'):
            _refuse_other_format(body)
            body = as_utf8(body)
        objects = body.count(b"{")
        if objects + body.count(b"[") > max_depth and _nests_deeper(body, max_depth):
            raise InvalidRequest(f"the JSON is nested more than {max_depth} levels deep")
        if len(body) > _SLICE:
            reserve(body.count(b'"') // 2 * _STRING_BYTES + objects * _OBJECT_BYTES)
        try:
            return cast(T, decoder.decode(body))
        except msgspec.DecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
        return cast(T, decoder.decode(_with_stand_ins(body, reserve)))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the request has the wrong form: {str(error)[:300]}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the request is not valid JSON: {_cause(body, error)}") from None


def as_utf8(text: bytes) -> bytes:
    encoding = json.detect_encoding(text)
    return text if encoding == "utf-8" else text.decode(encoding).encode()


def with_non_finite(text: bytes) -> bytes:
    """Part of a document from `read_json`, with NaN and infinity spelled as they came."""
    return text.replace(NAN, b"NaN").replace(INFINITY, b"Infinity")


def count_items(text: memoryview) -> int:
    """How many items a JSON list or object has, without making them; 1 for an empty one."""
    parts = _structure(text, _NOT_STRUCTURE_OR_COMMA)
    return 1 + sum(int(((marks == ord(",")) & (depths == 1)).sum()) for marks, depths in parts)


@cache
def _decoder(message: type) -> msgspec.json.Decoder[Any]:
    """It is lax, so that 64.0 is an integer: many languages cannot write it otherwise."""
    return msgspec.json.Decoder(message, strict=False)


def _cause(body: bytes, error: Exception) -> str:
    """Why a body could not be read. The parser's own words mislead for a lone surrogate."""
    if half := _LONE_SURROGATE.search(body.replace(b"\\\\", b"  ")):
        return (
            f"{half[0].decode()} (byte {half.start()}) is half of a UTF-16 surrogate pair; "
            "was a text cut in the middle of a character?"
        )
    return str(error) if body.strip() else "it is empty"


def _refuse_other_format(body: bytes) -> None:
    head = body[:512]
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] not in b"{[":
        for signature, name in _OTHER_FORMATS:
            if re.match(signature, head, re.DOTALL):
                raise InvalidRequest(f"the request is not valid JSON: it looks like {name}")


def _with_stand_ins(body: bytes, reserve: Reserve) -> bytearray:
    reserve(len(body) + len(NAN) * (body.count(b"NaN") + body.count(b"Infinity")))
    masked = bytearray()
    for match in _UP_TO_NON_FINITE.finditer(body):
        masked += memoryview(body)[match.start() : match.end(1)]
        masked += match[2].replace(b"NaN", NAN).replace(b"Infinity", INFINITY)
        reserve(0)
    return masked


def _nests_deeper(body: bytes, limit: int) -> bool:
    return any(depths.max() > limit for _, depths in _structure(memoryview(body), _NOT_STRUCTURE))


def _structure(text: memoryview, dropped: bytes) -> Iterator[tuple[Array, Array]]:
    """A slice at a time, the marks that are not dropped and the depth at each; 0 in a string."""
    start, depth, in_string = 0, 0, False
    while start < len(text):
        # No escape may be cut in two.
        cut = _NOT_BACKSLASH.search(text, start + _SLICE)
        part = bytes(text[start : (end := cut.end() if cut else len(text))])
        start = end
        if b"\\" in part:
            part = part.replace(b"\\\\", b"").replace(b'\\"', b"")
        if len(marks := np.frombuffer(part.translate(None, dropped), np.uint8)):
            quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
            depths = np.cumsum(_DEPTH_STEP[marks] * ~quoted) + depth
            depth, in_string = depths[-1], quoted[-1]
            yield marks, depths * ~quoted
