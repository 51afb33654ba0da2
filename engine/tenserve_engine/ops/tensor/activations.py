"""Activation functions."""

from functools import cache
from typing import Annotated, Any, Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dims
from tenserve_engine.ops.batch_rules import broadcasting
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.erf import gelu
from tenserve_engine.ops.tensor.operands import mixed_types, require_broadcast_to, scalar
from tenserve_engine.ops.tensor.precision import in_float, widened
from tenserve_engine.ops.tensor.shared_rules import UNARY

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_WORTH_CLIPPING = 2048


@cache
def _zero(dtype: DType) -> Array:
    """numpy takes longer to convert a scalar than to run a small operation."""
    return np.zeros((), dtype)


def _is_worth_clipping(x: Array) -> bool:
    """Against a scalar, `clip` is vectorised and `maximum` is not, but `maximum` starts sooner."""
    return x.size > _WORTH_CLIPPING and x.dtype.char in "fd"


@op("Relu", since=6, **UNARY)
def relu(x: Array, /) -> Array:
    if _is_worth_clipping(x):
        return x.clip(0.0, np.inf)
    return np.asarray(np.maximum(x, _zero(x.dtype)))


def _negative_part(x: Array) -> Array:
    if _is_worth_clipping(x):
        return x.clip(-np.inf, 0.0)
    return np.asarray(np.minimum(x, x.dtype.type(0)))


def _clip_values(site: Site) -> Array:
    elements = site.dims(0)
    for position, bound in ((1, dims.maximum), (2, dims.minimum)):
        if site.has(position):
            elements = tuple(bound(element, *site.dims(position)) for element in elements)
    return np.array(elements, object).reshape(site.elements(0).shape)


@op("Clip", since=11, values=_clip_values, **UNARY)
def clip(x: Array, low: Array | None = None, high: Array | None = None, /) -> Array:
    if low is None and high is None:
        return x
    for bound in (low, high):
        if bound is not None and bound.dtype != x.dtype:
            raise mixed_types(x, bound)
    least: Any = None if low is None else widened(scalar(low, "min"))
    most: Any = None if high is None else widened(scalar(high, "max"))
    return np.asarray(widened(x).clip(least, most), x.dtype)


@op("Clip", since=6, until=10, **UNARY)
@in_float
def clip_by_attributes(
    x: Array, /, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX
) -> Array:
    return x.clip(min, max)


def _one_plus_exp(x: Array, scale: float) -> Array:
    result = np.asarray(x * scale)
    np.exp(result, out=result)
    result += 1
    return result


@op("Sigmoid", since=6, **UNARY)
@in_float
def sigmoid(x: Array, /) -> Array:
    result = _one_plus_exp(x, -1)
    np.divide(1, result, out=result)
    return result


@op("Swish", since=24, **UNARY)
@in_float
def swish(x: Array, /, *, alpha: float = 1.0) -> Array:
    result = _one_plus_exp(x, -alpha)
    np.divide(x, result, out=result)
    return result


@op("HardSigmoid", since=6, **UNARY)
@in_float
def hard_sigmoid(x: Array, /, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    result = np.asarray(x * alpha)
    result += beta
    return result.clip(0.0, 1.0, out=result)


@op("HardSwish", since=14, **UNARY)
@in_float
def hard_swish(x: Array, /) -> Array:
    result = hard_sigmoid(x, alpha=1 / 6)
    result *= x
    return result


@op("LeakyRelu", since=6, **UNARY)
@in_float
def leaky_relu(x: Array, /, *, alpha: float = 0.01) -> Array:
    result = np.asarray(x * alpha)
    if not 0 < alpha <= 1:
        return np.where(x < 0, result, x)
    np.maximum(result, x, out=result)
    return result


@op("PRelu", since=7, shape=like_input, rows=broadcasting)
def prelu(x: Array, slope: Array, /) -> Array:
    if x.dtype != slope.dtype:
        raise mixed_types(x, slope)
    require_broadcast_to(slope, x.shape, "the slope")
    if not np.isfinite(slope).all():
        return np.where(x < 0, x * slope, x)
    # Several times quicker than `where`, but it multiplies every slope by zero.
    result = _negative_part(x)
    result *= slope
    result += relu(x)
    return result


@op("ThresholdedRelu", since=10, **UNARY)
@in_float
def thresholded_relu(x: Array, /, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@op("Elu", since=6, **UNARY)
@in_float
def elu(x: Array, /, *, alpha: float = 1.0) -> Array:
    return np.asarray(relu(x) + alpha * np.expm1(_negative_part(x)))


@op("Selu", since=6, **UNARY)
@in_float
def selu(
    x: Array, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return elu(x, alpha=alpha) * gamma


def _require_nonzero(name: str, value: float) -> None:
    if value == 0:
        raise OperatorError(f"{name} must not be 0")


@op("Celu", since=12, **UNARY)
@in_float
def celu(x: Array, /, *, alpha: Annotated[float, _require_nonzero] = 1.0) -> Array:
    return np.asarray(relu(x) + np.minimum(alpha * np.expm1(x / alpha), 0))


@op("Softplus", **UNARY)
@in_float
def softplus(x: Array, /) -> Array:
    return np.asarray(relu(x) + np.log1p(np.exp(-abs(x))))


@op("Softsign", **UNARY)
@in_float
def softsign(x: Array, /) -> Array:
    return x / (abs(x) + 1)


@op("Mish", since=18, **UNARY)
@in_float
def mish(x: Array, /) -> Array:
    return np.asarray(x * np.tanh(softplus(x)))


@op("Shrink", since=9, **UNARY)
@in_float
def shrink(x: Array, /, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _gated(gate: Array, linear: Array) -> Array:
    if gate.shape != linear.shape:
        raise OperatorError(f"shapes {list(gate.shape)} and {list(linear.shape)} must be equal")
    gate *= linear
    return gate


@op("SwiGLU", since=28, shape=like_input, rows=broadcasting)
@in_float
def swiglu(gate: Array, linear: Array, /, *, alpha: float = 1.0) -> Array:
    return _gated(swish(gate, alpha=alpha), widened(linear))


@op("GeGLU", since=29, shape=like_input, rows=broadcasting)
@in_float
def geglu(gate: Array, linear: Array, /, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return _gated(gelu(gate, approximate=approximate), widened(linear))
