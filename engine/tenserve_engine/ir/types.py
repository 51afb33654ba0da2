"""The types of values. `None` in any field means that it is not known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tenserve_engine.ir.dims import Shape

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

MAX_RANK = 64
"""numpy's own limit."""


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType | None = None
    shape: Shape | None = None


@dataclass(frozen=True, slots=True)
class SequenceType:
    element: ValueType | None = None


@dataclass(frozen=True, slots=True)
class MapType:
    key: DType | None = None
    value: ValueType | None = None


@dataclass(frozen=True, slots=True)
class OptionalType:
    element: ValueType | None = None


ValueType: TypeAlias = TensorType | SequenceType | MapType | OptionalType
