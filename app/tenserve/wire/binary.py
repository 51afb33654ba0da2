"""The protocol's binary form of a tensor: little-endian, row-major, text behind its length."""

import math

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import BOOL, TEXT, Array, DType, datatype_of


def read_binary(name: str, data: memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    if dtype == TEXT:
        return _read_strings(name, data, count).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidRequest(
            f"input {name!r} of {datatype_of(dtype)} and shape {list(shape)} "
            f"takes {count * dtype.itemsize} bytes, but got {len(data)}"
        )
    if dtype == BOOL and (largest := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise InvalidRequest(f"input {name!r} is BOOL and must hold 0 or 1, but got {largest}")
    return np.frombuffer(data, dtype).reshape(shape)


def _read_strings(name: str, data: memoryview, count: int) -> Array:
    strings: list[str] = []
    end = 0
    while end < len(data) and len(strings) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"input {name!r} must be UTF-8 text: {error}") from None
    if end != len(data) or len(strings) != count:
        raise InvalidRequest(
            f"input {name!r} must hold {count} strings, each behind a 4-byte length, "
            f"but its {len(data)} bytes do not"
        )
    return np.array(strings, TEXT)


def write_binary(array: Array) -> bytes:
    if datatype_of(array.dtype) != "BYTES":
        return (array if array.dtype.isnative else array.byteswap()).tobytes()
    strings = (s if isinstance(s, bytes) else s.encode() for s in array.ravel().tolist())
    return b"".join(len(string).to_bytes(4, "little") + string for string in strings)
