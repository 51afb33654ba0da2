"""Finds the GELU and SiLU families, however an exporter has ordered their products."""

import math
from typing import NamedTuple

from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, ops
from tenserve_engine.passes.queries import is_about, is_float32, number, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_A, _B = Pattern(name="a"), Pattern(name="b")
_MAX_DEPTH = 5


class _Product(NamedTuple):
    """A constant coefficient times some values."""

    coefficient: float
    factors: list[Value]

    def is_power_of(self, x: Value, power: int, coefficient: float) -> bool:
        return self.factors == [x] * power and is_about(self.coefficient, coefficient)


def _product(edit: Editor, value: Value, depth: int = 0) -> _Product:
    """Flatten multiplications, as far as the values that something else reads too."""
    if depth == _MAX_DEPTH:
        return _Product(1.0, [value])
    find = edit.match if value is edit.result else edit.peel
    for found in find(ops.any_of("Mul", "Div", "Pow")(_A, _B), value):
        a, b, name = found["a"], found["b"], producer_of(value).op_type
        if name == "Pow":
            if b.constant is not None and b.constant.tolist() == 3:
                return _Product(1.0, [a, a, a])
        elif constant := number(b, a):
            coefficient, factors = _product(edit, a, depth + 1)
            return _Product(coefficient * (constant if name == "Mul" else 1 / constant), factors)
        elif name == "Mul" and a.constant is None and b.constant is None:
            if a is b:
                return _Product(1.0, [a, a])
            left, right = _product(edit, a, depth + 1), _product(edit, b, depth + 1)
            return _Product(left.coefficient * right.coefficient, left.factors + right.factors)
    return _Product(1.0, [value])


def _is_tanh_argument(edit: Editor, argument: Value, x: Value) -> bool:
    """Whether it is sqrt(2/pi) * (x + 0.044715 * x**3)."""
    coefficient, factors = _product(edit, argument)
    if not is_about(coefficient, math.sqrt(2 / math.pi)) or len(factors) > 2:
        return False
    for index, total in enumerate(factors):
        outside = factors[:index] + factors[index + 1 :]
        for terms in edit.peel(ops.Add(_A, _B), total):
            if outside:  # x * (1 + 0.044715 * x**2)
                linear, power = outside == [x] and number(terms["a"], x) == 1, 2
            else:
                linear, power = terms["a"] is x, 3
            if linear and _product(edit, terms["b"]).is_power_of(x, power, 0.044715):
                return True
    return False


def _gelu(edit: Editor, x: Value, gate: Value) -> Value | None:
    for found in edit.peel(ops.Add(ops.any_of("Erf", "Tanh")(_A).named("curve"), _B), gate):
        if number(found["b"], x) != 1:
            continue
        if producer_of(found["curve"]).op_type == "Tanh":
            if _is_tanh_argument(edit, found["a"], x):
                return edit.add("Gelu", x, approximate="tanh")
        elif _product(edit, found["a"]).is_power_of(x, 1, math.sqrt(0.5)):
            return edit.add("Gelu", x)
    return None


def _swish(edit: Editor, x: Value, gate: Value) -> Value | None:
    for found in edit.peel(ops.Sigmoid(_A), gate):
        alpha, factors = _product(edit, found["a"])
        if factors == [x]:
            return edit.add("Swish", x, alpha=alpha)
    for found in edit.peel(ops.HardSigmoid(_A), gate):
        line = edit.attributes(gate)
        if found["a"] is x and is_about(line["alpha"], 1 / 6) and line["beta"] == 0.5:
            return edit.add("HardSwish", x)
    return None


@rule(lambda: ops.any_of("Mul", "Div")())
def gated_activation(edit: Editor) -> Replacement:
    coefficient, factors = _product(edit, edit.result)
    if len(factors) != 2 or not is_float32(*factors):
        return None
    a, b = factors
    if is_about(coefficient, 0.5):
        return _gelu(edit, a, b) or _gelu(edit, b, a)
    if coefficient == 1:
        return _swish(edit, a, b) or _swish(edit, b, a)
    return None


RULES = [gated_activation]
