"""The protocol's binary form of a tensor: little-endian, row-major, text behind its length."""

import math
from collections.abc import Sequence

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import BOOL, TEXT, Array, DType, datatype_of
from tenserve.wire.documents import Reserve, unlimited

_STRING_BYTES = 96
_SLICE = 2**14


def read_binary(
    name: str, data: memoryview, dtype: DType, shape: tuple[int, ...], reserve: Reserve = unlimited
) -> Array:
    count = math.prod(shape)
    if dtype == TEXT:
        reserve(min(count, len(data) // 4) * _STRING_BYTES + len(data))
        return _read_strings(name, data, count, reserve).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidRequest(
            f"input {name!r} of {datatype_of(dtype)} and shape {list(shape)} "
            f"takes {count * dtype.itemsize} bytes, but got {len(data)}"
        )
    if dtype == BOOL and (largest := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise InvalidRequest(f"input {name!r} is BOOL and must hold 0 or 1, but got {largest}")
    return np.frombuffer(data, dtype).reshape(shape)


def _read_strings(name: str, data: memoryview, count: int, reserve: Reserve) -> Array:
    strings: list[str] = []
    end = 0
    while end < len(data) and len(strings) < count:
        if not len(strings) % _SLICE:
            reserve(0)
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(_text(name, data[start:end]))
    if end != len(data) or len(strings) != count:
        raise InvalidRequest(
            f"input {name!r} must hold {count} strings, each behind a 4-byte length, "
            f"but its {len(data)} bytes do not"
        )
    return np.array(strings, TEXT)


def read_texts(name: str, items: Sequence[bytes], reserve: Reserve) -> Array:
    """An array of text from separate UTF-8 strings, as gRPC's typed contents have them."""
    reserve(len(items) * _STRING_BYTES)
    return np.array([_text(name, item) for item in items], TEXT)


def _text(name: str, data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"input {name!r} must be UTF-8 text: {error}") from None


def binary_view(array: Array) -> memoryview:
    """What `write_binary` gives, but with no copy if the array is contiguous and native."""
    if array.dtype.hasobject or array.dtype.kind in "SUT" or not array.dtype.isnative:
        return memoryview(write_binary(array))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write_binary(array: Array) -> bytes:
    if datatype_of(array.dtype) != "BYTES":
        return (array if array.dtype.isnative else array.byteswap()).tobytes()
    strings = (s if isinstance(s, bytes) else s.encode() for s in array.ravel().tolist())
    return b"".join(len(string).to_bytes(4, "little") + string for string in strings)
