"""DequantizePacked: the block formats of GGUF files, except those that need large codebooks.

A decoder takes bytes as [block, byte] and gives float32 as [block, element].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ir.sizes import Ints, runs
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import dtype_attribute
from tenserve_engine.ops.tensor.operands import require_choice, require_shape

_BLOCK_ELEMENTS = 1 << 17

_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _number(blocks: Array, at: int, form: str = "<f2") -> Array:
    return blocks[:, at : at + np.dtype(form).itemsize].copy().view(form).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Of each run of bytes, the lowest field of every byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(len(data), -1).astype(np.float32)


def _grouped(values: Array, scales: Array, minima: Array | None = None) -> Array:
    """Each scale, and each minimum, serves an equal run of the values."""
    y: Array = values.reshape(*scales.shape, -1) * scales[..., None]
    if minima is not None:
        y -= minima[..., None]
    return y.reshape(values.shape)


def _five_bits(data: Array) -> Array:
    values: Array = _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1, 1)
    return values


def _looked_up(table: Array, data: Array, run: int) -> Array:
    return table.take(_fields(data, 4, run).astype(np.intp))


def _q2_k(b: Array) -> Array:
    scales, minima = np.split(_fields(b[:, :16], 4, 16), 2, 1)
    return _grouped(_fields(b[:, 16:80], 2, 32), _number(b, 80) * scales, _number(b, 82) * minima)


def _q3_k(b: Array) -> Array:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    values = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    return _grouped(values, _number(b, 108) * scales)


def _with_six_bit_scales(b: Array, values: Array) -> Array:
    scales = np.hstack((b[:, 4:8] & 63, b[:, 12:16] & 15 | b[:, 4:8] >> 6 << 4))
    minima = np.hstack((b[:, 8:12] & 63, b[:, 12:16] >> 4 | b[:, 8:12] >> 6 << 4))
    return _grouped(values, _number(b, 0) * scales, _number(b, 2) * minima)


def _q6_k(b: Array) -> Array:
    values = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _grouped(values, _number(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 4:8], 4, 1) + 16 * _fields(b[:, 2:4], 2, 1) - 32
    return _grouped(_looked_up(_NONLINEAR, b[:, 8:], 16), _number(b, 0) * scales)


def _tq1_0(b: Array) -> Array:
    """A byte is a fraction whose first base-3 digits are the values."""
    parts = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    shifted = np.hstack([run * 3**digit for run, digits in parts for digit in range(digits)])
    return _grouped(np.floor(shifted * np.float32(3 / 256)) - 1, _number(b, 52))


def _mxfp4(b: Array) -> Array:
    scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _grouped(_looked_up(_DOUBLED_FLOAT4, b[:, 1:], 16), scales)


def _nvfp4(b: Array) -> Array:
    codes = b[:, :4]
    magnitudes = (codes & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    # The format has no sign and no NaN: 127 stands for 0, and 255 for the next value up.
    scales = np.where(codes == 127, 0, np.nan_to_num(magnitudes, nan=480)) / 2
    return _grouped(_looked_up(_DOUBLED_FLOAT4, b[:, 4:], 8), scales)


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Array], Array]


_FORMATS = {
    f"gguf:{name}": layout
    for name, layout in {
        "q1_0": _Format(128, 18, lambda b: _number(b, 0) * (2 * _fields(b[:, 2:], 1, 1) - 1)),
        "q2_0": _Format(64, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 2, 1) - 1)),
        "q4_0": _Format(32, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
        "q4_1": _Format(32, 20, lambda b: _number(b, 0) * _fields(b[:, 4:], 4, 16) + _number(b, 2)),
        "q5_0": _Format(32, 22, lambda b: _number(b, 0) * (_five_bits(b[:, 2:]) - 16)),
        "q5_1": _Format(32, 24, lambda b: _number(b, 0) * _five_bits(b[:, 4:]) + _number(b, 2)),
        "q8_0": _Format(32, 34, lambda b: _number(b, 0) * b[:, 2:].view(np.int8)),
        "q8_1": _Format(32, 36, lambda b: _number(b, 0) * b[:, 4:].view(np.int8)),
        "q2_k": _Format(256, 84, _q2_k),
        "q3_k": _Format(256, 110, _q3_k),
        "q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
        "q5_k": _Format(
            256,
            176,
            lambda b: _with_six_bit_scales(
                b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32)
            ),
        ),
        "q6_k": _Format(256, 210, _q6_k),
        "q8_k": _Format(256, 292, lambda b: _number(b, 0, "<f4") * b[:, 4:260].view(np.int8)),
        "iq4_nl": _Format(32, 18, lambda b: _number(b, 0) * _looked_up(_NONLINEAR, b[:, 2:], 16)),
        "iq4_xs": _Format(256, 136, _iq4_xs),
        "tq1_0": _Format(256, 54, _tq1_0),
        "tq2_0": _Format(256, 66, lambda b: _number(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
        "mxfp4": _Format(32, 17, _mxfp4),
        "nvfp4": _Format(64, 36, _nvfp4),
    }.items()
}


@op(
    "DequantizePacked",
    since=29,
    shape=lambda site: site["shape"],
    dtype=dtype_attribute("output_dtype"),
)
class DequantizePacked:
    def __init__(self, *, format: str, shape: Ints, output_dtype: int = 1) -> None:
        require_choice("format", format, _FORMATS)
        self.format, self.shape = _FORMATS[format], shape
        self.dtype = dtypes.from_code(output_dtype)
        if not shape or min(shape) < 0 or shape[-1] % self.format.elements:
            raise OperatorError(
                f"shape is {list(shape)}; it must end in a multiple of {self.format.elements}"
            )

    def __call__(self, x: Array, /) -> Array:
        elements, size, decode = self.format
        count = math.prod(self.shape) // elements
        require_shape("the packed input", x, count * size)
        blocks, y = x.reshape(count, size), np.empty((count, elements), self.dtype)
        for part in interruptible(runs(count, _BLOCK_ELEMENTS // elements)):
            y[part] = decode(blocks[part])
        return y.reshape(self.shape)
