"""Mathematical functions of one element."""

import operator

import numpy as np

from tenserve_engine.ir import Array, dims
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.tensor.precision import as_float
from tenserve_engine.ops.tensor.shared_rules import UNARY, each_element

# Each with the first opset that has it in its present form.
_REAL_FUNCTIONS: dict[str, tuple[np.ufunc, int]] = {
    "Acos": (np.arccos, 7),
    "Acosh": (np.arccosh, 9),
    "Asin": (np.arcsin, 7),
    "Asinh": (np.arcsinh, 9),
    "Atan": (np.arctan, 7),
    "Atanh": (np.arctanh, 9),
    "Ceil": (np.ceil, 6),
    "Cos": (np.cos, 7),
    "Cosh": (np.cosh, 9),
    "Exp": (np.exp, 6),
    "Expm1": (np.expm1, 29),
    "Floor": (np.floor, 6),
    "Log": (np.log, 6),
    "Log1p": (np.log1p, 29),
    "Reciprocal": (np.reciprocal, 6),
    "Round": (np.rint, 11),
    "Sin": (np.sin, 7),
    "Sinh": (np.sinh, 9),
    "Sqrt": (np.sqrt, 6),
    "Tan": (np.tan, 7),
    "Tanh": (np.tanh, 6),
}


def _declare(name: str, ufunc: np.ufunc, since: int) -> None:
    @op(name, since=since, **UNARY)
    def function(x: Array, /) -> Array:
        y: Array = ufunc(x) if x.dtype.char in "fd" else ufunc(as_float(x)).astype(x.dtype)
        return y


for _name, (_ufunc, _since) in _REAL_FUNCTIONS.items():
    _declare(_name, _ufunc, _since)


@op("Neg", since=6, values=each_element(operator.neg), **UNARY)
def neg(x: Array, /) -> Array:
    return -x


@op("Abs", since=6, values=each_element(lambda d: dims.maximum(d, -d)), **UNARY)
def absolute(x: Array, /) -> Array:
    return abs(x)


@op("Sign", since=9, **UNARY)
def sign(x: Array, /) -> Array:
    return np.asarray(np.sign(x))
