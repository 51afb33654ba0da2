"""Finds the GELU and SiLU families, however an exporter has ordered their products."""

import math
from typing import NamedTuple

from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, ops
from tenserve_engine.passes.queries import is_about, is_float32, number
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_A, _B = Pattern(name="a"), Pattern(name="b")
_MAX_DEPTH = 5


class _Product(NamedTuple):
    coefficient: float
    factors: list[Value]

    def is_power_of(self, x: Value, power: int, coefficient: float) -> bool:
        return self.factors == [x] * power and is_about(self.coefficient, coefficient)


def _product(edit: Editor, value: Value, depth: int = 0) -> _Product:
    """Flatten multiplications, as far as the values that something else reads too."""
    is_root = value.producer is edit.root
    steps = ops.any_of("Mul", "Div", "Pow")(_A, _B)
    for found in (edit.match if is_root else edit.peel)(steps, value) if depth < _MAX_DEPTH else ():
        a, b, name = found["a"], found["b"], value.producer and value.producer.op_type
        constant = number(b, a)
        if name == "Pow" and b.constant is not None and b.constant.tolist() == 3:
            return _Product(1.0, [a] * 3)
        if name != "Pow" and constant:
            coefficient, factors = _product(edit, a, depth + 1)
            return _Product(coefficient * (constant if name == "Mul" else 1 / constant), factors)
        if name == "Mul" and a.constant is None and b.constant is None:
            left, right = (
                (_Product(1.0, [v]) if a is b else _product(edit, v, depth + 1)) for v in (a, b)
            )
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
            linear = outside == [x] and number(terms["a"], x) == 1 if outside else terms["a"] is x
            if linear and _product(edit, terms["b"]).is_power_of(x, 3 - len(outside), 0.044715):
                return True
    return False


def _gated(edit: Editor, x: Value, gate: Value, coefficient: float) -> Value | None:
    for found in edit.peel(ops.Add(ops.any_of("Erf", "Tanh")(_A).named("curve"), _B), gate):
        curve = found["curve"].producer
        if curve is None or number(found["b"], x) != 1 or not is_about(coefficient, 0.5):
            continue
        if curve.op_type == "Tanh" and _is_tanh_argument(edit, found["a"], x):
            return edit.add("Gelu", x, approximate="tanh")
        if curve.op_type == "Erf" and _product(edit, found["a"]).is_power_of(x, 1, math.sqrt(0.5)):
            return edit.add("Gelu", x)
    for found in edit.peel(ops.Sigmoid(_A), gate):
        alpha, factors = _product(edit, found["a"])
        if factors == [x] and coefficient == 1:
            return edit.add("Swish", x, alpha=alpha)
    for found in edit.peel(ops.HardSigmoid(_A), gate):
        shape = edit.attributes(gate)
        if (
            found["a"] is x
            and coefficient == 1
            and is_about(shape["alpha"], 1 / 6)
            and shape["beta"] == 0.5
        ):
            return edit.add("HardSwish", x)
    return None


@rule(lambda: ops.any_of("Mul", "Div")())
def gated_activation(edit: Editor) -> Replacement:
    coefficient, factors = _product(edit, edit.root.outputs[0])
    if len(factors) != 2 or not is_float32(*factors):
        return None
    a, b = factors
    return _gated(edit, a, b, coefficient) or _gated(edit, b, a, coefficient)


RULES = [gated_activation]
