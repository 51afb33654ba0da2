"""The protocol's names for element types."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
TEXT = np.dtype(object)

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": TEXT,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def datatype_of(dtype: DType) -> str:
    """Types that the protocol lacks go by numpy's name in capitals, such as `INT4`."""
    if dtype in _NAMES:
        return _NAMES[dtype]
    if dtype.kind in "SUT":
        return "BYTES"
    return _NAMES.get(dtype.newbyteorder("=")) or dtype.name.upper()


def dtype_of(datatype: str) -> DType | None:
    name = datatype.upper()
    if name in DTYPES:
        return DTYPES[name]
    scalar = getattr(ml_dtypes, name.lower(), None)
    return np.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, np.generic) else None


@cache
def integer_range(dtype: DType) -> range | None:
    """The values of an integer type, the narrow ones included; None for any other type."""
    if not dtype.name.startswith(("int", "uint")):
        return None
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return range(int(limits.min), int(limits.max) + 1)
