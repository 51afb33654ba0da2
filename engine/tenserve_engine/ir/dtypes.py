"""Element types. Narrow ones come from ml_dtypes, one element a byte; text is `str` objects."""

from functools import cache

import numpy as np
from onnx import TensorProto, helper

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir.types import DType

BOOL = np.dtype(np.bool_)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)
STRING = np.dtype(object)

_BY_CODE: dict[int, DType] = {
    code: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in helper.get_all_tensor_dtypes()
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_BY_STANDARD_NAME = {TensorProto.DataType.Name(code).lower(): t for code, t in _BY_CODE.items()}


def from_code(code: int) -> DType:
    """The element type with this number in the ONNX standard."""
    if code not in _BY_CODE:
        raise OperatorError(f"{code} is not the number of an element type")
    return _BY_CODE[code]


def to_code(dtype: DType) -> int:
    return _CODES[dtype]


def from_standard_name(name: str) -> DType | None:
    """The element type that the standard spells `float`, `int64`, `string` and so on."""
    return _BY_STANDARD_NAME.get(name)


def name_of(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


@cache
def is_float(dtype: DType) -> bool:
    """Unlike `dtype.kind`, this knows bfloat16 and the 8- and 4-bit floats."""
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))
