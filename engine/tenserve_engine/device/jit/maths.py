"""Elementary functions on traced vectors, within a few units of float32's last place.

The coefficients are minimax fits of the relative error. NaN always comes out as NaN.
"""

import math
from collections.abc import Sequence

from tenserve_engine.device.jit.tracing import (
    FLOAT,
    INT32,
    Operand,
    Term,
    at_least,
    at_most,
    fma,
    lanewise,
    where,
)
from tenserve_engine.ops.tensor.erf import GELU_EXPONENTS

_EXP = (1.0, 1.0, 0.499992288, 0.166671163, 0.0418905535, 0.0083124789)
_ERF_NUMERATOR = (
    *(1.12837915, 0.190406556, 0.0527487392),
    *(0.00376562172, 0.000284882987, 2.05008872e-06),
)
_ERF_DENOMINATOR = (1.0, 0.502076158, 0.114109152, 0.0149692263, 0.00116253694, 3.80917434e-05)
_TANH_NUMERATOR = (0.999999979, 0.13381029, 0.00349559203, 2.06091419e-05, 1.33547354e-08)
_TANH_DENOMINATOR = (1.0, 0.467143446, 0.0258769973, 0.0003285641, 7.77659038e-07)

ROUNDER = 1.5 * 2**23
"""Adding this rounds a float32 below 2**22 to a whole number, and leaves that in the low bits."""
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


def clamp(x: Term, low: Operand, high: Operand) -> Term:
    return at_most(at_least(x, low), high)


def exp(x: Term) -> Term:
    mantissa, rounded = _exp_parts(clamp(x, -104.0, 89.0))
    # Two factors reach both the subnormals and infinity, which one exponent field cannot.
    exponent = (rounded.bits_as(INT32) << 22) >> 22
    half = exponent >> 1
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Term) -> Term:
    """Cheaper than `exp`, and zero below 2e-35 so that slow subnormals never follow from it."""
    mantissa, rounded = _exp_parts(x)
    return where(x < -80.0, 0.0, mantissa * _power_of_two(rounded.bits_as(INT32)))


def sigmoid(x: Term, numerator: Operand = 1.0) -> Term:
    return _over_one_plus_exp(numerator, -x)


def erf(x: Term) -> Term:
    return _saturating_ratio(x, 3.92, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def tanh(x: Term) -> Term:
    return _saturating_ratio(x, 9.0, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def gelu(x: Term, approximate: str) -> Term:
    """As a sigmoid, since `1 + erf` cancels for negative `x`."""
    return _over_one_plus_exp(x, x * _polynomial(x * x, GELU_EXPONENTS[approximate]))


def round_half_even(x: Term) -> Term:
    return where(lanewise("fabs", x) < 2.0**22, (x + ROUNDER) - ROUNDER, x)


def _over_one_plus_exp(numerator: Operand, x: Term) -> Term:
    """Here `exp` needs no subnormals, and may reach infinity a little early."""
    mantissa, rounded = _exp_parts(clamp(x, -87.0, 89.0))
    return numerator / fma(mantissa, _power_of_two(rounded.bits_as(INT32)), 1.0)


def _exp_parts(x: Term) -> tuple[Term, Term]:
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    return _polynomial(fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x)), _EXP), rounded


def _power_of_two(exponent: Term) -> Term:
    return ((exponent + 127) << 23).bits_as(FLOAT)


def _saturating_ratio(
    x: Term, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Term:
    """An odd function that is exactly ±1 from `limit` on."""
    square = x * x
    ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return clamp(where(square > limit * limit, x, ratio), -1.0, 1.0)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result
