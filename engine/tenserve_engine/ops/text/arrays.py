"""Between arrays of text and lists."""

from collections.abc import Sequence

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops.budget import interruptible, reserve


def strings_of(x: Array) -> list[str]:
    if x.dtype != dtypes.STRING:
        raise OperatorError(f"the input must be text, not {dtypes.name_of(x.dtype)}")
    strings: list[str] = x.ravel().tolist()
    return strings


def padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], padding: str) -> Array:
    """An array of this shape with one more axis, as long as the longest row."""
    width = max(map(len, rows), default=0)
    reserve(len(rows) * width * dtypes.STRING.itemsize)
    table = np.full((len(rows), width), padding, object)
    for line, row in interruptible(zip(table, rows, strict=True)):
        line[: len(row)] = row
    return table.reshape(*shape, width)
