"""The error function, which numpy lacks, and the Gaussian activation built on it."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.tensor.precision import in_float
from tenserve_engine.ops.tensor.shared_rules import UNARY

# erf(x) = tanh(x P(x²)) within a relative 1e-7: a minimax fit on [0, 4], lowest power first.
# P keeps growing past 4, where float32 rounds erf to 1, so no input needs clamping.
_ATANH_ERF = (
    1.12837927,
    1.02769056e-1,
    -1.91830818e-4,
    -6.19784656e-4,
    8.76373295e-5,
    -5.66847641e-6,
    1.41852291e-7,
)

# x (1 + tanh(u)) / 2 = x / (1 + exp(-2u)), which does not cancel for negative x.
GELU_EXPONENTS = {
    "none": [-2 * c / math.sqrt(2) ** (2 * n + 1) for n, c in enumerate(_ATANH_ERF)],
    "tanh": [-2 * c * math.sqrt(2 / math.pi) for c in (1, 0.044715)],
}

_NODES_PER_UNIT = 128
_LAST_NODE = 6.0
_TAYLOR_TERMS = 7

# Few enough elements that the many passes over them stay in cache.
_BLOCK = 32768


def _in_blocks(function: Callable[[Array], Array], x: Array) -> Array:
    if x.size <= _BLOCK:
        return function(x) if x.ndim else function(x[None]).reshape(())
    result = np.empty_like(x)
    with np.nditer(
        [x, result], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_BLOCK
    ) as blocks:
        for source, target in blocks:
            target[...] = function(source)
    return result


def _odd_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    square = x * x
    result: Array = square * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= square
    result += coefficients[0]
    result *= x
    return result


def _erf_float32(x: Array) -> Array:
    result = _odd_polynomial(x, _ATANH_ERF)
    np.tanh(result, out=result)
    return result


@cache
def _taylor_table() -> Array:
    """Row n holds the nth Taylor coefficient of erf at each node, from Hermite's recurrence."""
    nodes = np.arange(_LAST_NODE * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    rows = [np.array([math.erf(node) for node in nodes]), 2 * np.exp(-(nodes**2)) / np.pi**0.5]
    for n in range(2, _TAYLOR_TERMS):
        rows.append(-2 * (nodes * rows[-1] + rows[-2] * (n - 2) / (n - 1)) / n)
    return np.array(rows)


def _erf_float64(x: Array) -> Array:
    magnitude = np.minimum(np.abs(x), _LAST_NODE)
    nearest = np.rint(magnitude * _NODES_PER_UNIT)
    offset = magnitude - nearest / _NODES_PER_UNIT
    nodes = nearest.astype(np.intp)
    result = np.zeros_like(x)
    for row in _taylor_table()[::-1]:
        result *= offset
        result += row.take(nodes, mode="clip")
    np.copysign(result, x, out=result)
    return result


@op("Erf", since=9, **UNARY)
@in_float
def erf(x: Array, /) -> Array:
    return _in_blocks(_erf_float32 if x.itemsize == 4 else _erf_float64, x)


@op("Gelu", since=20, **UNARY)
@in_float
def gelu(x: Array, /, *, approximate: Literal["none", "tanh"] = "none") -> Array:

    def gated(block: Array) -> Array:
        result = _odd_polynomial(block, GELU_EXPONENTS[approximate])
        np.exp(result, out=result)
        result += 1
        np.divide(block, result, out=result)
        return result

    if x.itemsize == 8 and approximate == "none":
        return _in_blocks(lambda block: (_erf_float64(block / math.sqrt(2)) + 1) * 0.5 * block, x)
    return _in_blocks(gated, x)
