"""Tensors in every encoding, as read-only arrays. Raw data stays a view of its file."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from tenserve_engine.errors import LoadError, OperatorError
from tenserve_engine.formats.onnx.external import ExternalData
from tenserve_engine.formats.onnx.text import properties
from tenserve_engine.formats.onnx.wire import Payload
from tenserve_engine.ir import MAX_RANK, Array, DType, dtypes

MAX_DENSIFIED_BYTES = 2**30

_NARROW_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}
_NUMBER_FIELDS = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}
_DATA_FIELDS = ("raw_data", "string_data", *_NUMBER_FIELDS)


def element_type(code: int) -> DType:
    try:
        return dtypes.from_code(code)
    except OperatorError as error:
        raise LoadError(str(error)) from error


class TensorDecoder:
    """Its errors speak of "its data": the caller says which tensor is meant."""

    def __init__(self, payloads: Mapping[bytes, Payload], external: ExternalData) -> None:
        self._payloads, self._external = payloads, external
        self._densified_bytes = 0

    def dense(self, tensor: TensorProto) -> Array:
        if tensor.HasField("segment"):
            raise LoadError("tensors stored in segments are not supported")
        dtype, shape = element_type(tensor.data_type), _shape(tensor.dims)
        count = math.prod(shape)
        bits = _NARROW_BITS.get(tensor.data_type, dtype.itemsize * 8)
        field, raw = self._stored(tensor, _bytes_for(count, bits))
        typed_field = helper.tensor_dtype_to_field(tensor.data_type)
        if field not in (None, typed_field) and (field != "raw_data" or dtype == dtypes.STRING):
            raise LoadError(f"{dtypes.name_of(dtype)} elements cannot be stored in {field}")
        if dtype == dtypes.STRING:
            return _shaped(_strings(tensor.string_data, shape), shape)
        data: Array
        if raw is not None:
            data = np.frombuffer(raw, np.uint8)
        else:
            data = _bytes_of(
                np.array(getattr(tensor, typed_field), _NUMBER_FIELDS[typed_field]), dtype
            )
            if bits == 6:  # Typed data holds these one to an entry.
                data, bits = data & 0x3F, 8
        if data.size != _bytes_for(count, bits):
            raise LoadError(
                f"its data does not fit its shape: {dtypes.name_of(dtype)}{list(shape)} needs "
                f"{_bytes_for(count, bits):,} bytes, but there are {data.size:,}"
            )
        if bits < 8:
            data = _unpacked(data, bits)[:count]
        elif dtype == dtypes.BOOL and data.max(initial=0) > 1:
            data = data != 0
        return _shaped(data.view(dtype), shape)

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, shape = self.dense(tensor.values), _shape(tensor.dims)
        count = math.prod(shape)
        self._densified_bytes += count * values.itemsize
        if self._densified_bytes > MAX_DENSIFIED_BYTES:
            raise LoadError(f"sparse tensors may expand to {MAX_DENSIFIED_BYTES >> 30} GiB in all")
        is_text = values.dtype == dtypes.STRING
        dense = np.full(count, "", object) if is_text else np.zeros(count, values.dtype)
        if values.size:
            dense[_positions(self.dense(tensor.indices), values, shape)] = values
        return _shaped(dense, shape)

    def _stored(self, tensor: TensorProto, size: int) -> tuple[str | None, memoryview | None]:
        """The field that holds the data, and its bytes if they are laid out as in `raw_data`."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return "raw_data", self._external.read(properties(tensor.external_data), size)
        fields = [field for field in _DATA_FIELDS if len(getattr(tensor, field))]
        if len(fields) > 1:
            raise LoadError(f"it has data in both {fields[0]} and {fields[1]}")
        if fields == ["raw_data"]:
            return self._payloads.get(tensor.raw_data) or ("raw_data", memoryview(tensor.raw_data))
        return (fields[0] if fields else None), None


def _shape(dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > MAX_RANK:
        raise LoadError(f"it has {len(dims)} dimensions, and the limit is {MAX_RANK}")
    if any(size < 0 for size in dims):
        raise LoadError(f"its shape {list(dims)} has a negative dimension")
    return tuple(dims)


def _shaped(flat: Array, shape: tuple[int, ...]) -> Array:
    try:
        array = flat.reshape(shape)
    except ValueError as error:  # Only an empty tensor gets here with such a shape.
        raise LoadError(f"its shape {list(shape)} is too large") from error
    array.flags.writeable = False
    return array


def _bytes_for(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def _bytes_of(numbers: Array, dtype: DType) -> Array:
    """Typed data as `raw_data` would hold it: narrow types keep their bits in wide integers."""
    if numbers.itemsize > dtype.itemsize:
        bits = dtype.itemsize * 8
        for extreme in (int(numbers.min(initial=0)), int(numbers.max(initial=0))):
            if not -(2 ** (bits - 1)) <= extreme < 2**bits:
                raise LoadError(f"its data holds {extreme}, which does not fit in {dtype.name}")
        numbers = numbers.astype(f"u{dtype.itemsize}")
    return numbers.view(np.uint8)


def _unpacked(data: Array, bits: int) -> Array:
    """One element to a byte, from a stream that starts at the lowest bit."""
    if 8 % bits:
        stream = np.unpackbits(data, bitorder="little")
        elements = stream[: stream.size - stream.size % bits].reshape(-1, bits)
        return np.packbits(elements, axis=1, bitorder="little").ravel()
    elements = np.empty((data.size, 8 // bits), np.uint8)
    for place in range(8 // bits):
        np.right_shift(data, place * bits, out=elements[:, place])
    elements &= 2**bits - 1
    return elements.ravel()


def _strings(encoded: Sequence[bytes], shape: tuple[int, ...]) -> Array:
    if len(encoded) != math.prod(shape):
        raise LoadError(
            f"its data does not fit its shape: {len(encoded)} strings for {list(shape)}"
        )
    try:
        return np.array([string.decode() for string in encoded], object)
    except UnicodeDecodeError as error:
        raise LoadError(f"it holds text that is not UTF-8: {error.object[:40]!r}") from error


def _positions(indices: Array, values: Array, shape: tuple[int, ...]) -> Array:
    """Where a sparse tensor's values go in the flattened whole."""
    layouts = [(values.size,), (values.size, len(shape))]
    if values.ndim != 1 or indices.shape not in layouts or indices.dtype.kind not in "iu":
        raise LoadError(
            f"{indices.dtype}{list(indices.shape)} indices do not fit "
            f"sparse values of shape {list(values.shape)}"
        )
    coordinates, sizes = (
        (indices.T, shape) if indices.ndim == 2 else ([indices], [math.prod(shape)])
    )
    try:
        positions: Array = np.ravel_multi_index(tuple(coordinates), sizes)
    except (ValueError, TypeError) as error:
        raise LoadError(f"a sparse index is outside its shape {list(shape)}") from error
    return positions
