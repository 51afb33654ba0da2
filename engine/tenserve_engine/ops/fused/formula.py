"""A chain of elementwise float32 operators as one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.batch_rules import broadcasting
from tenserve_engine.ops.registry import BUILT_IN, FUSED, NEWEST, op
from tenserve_engine.ops.shape_rules import broadcast_inputs, input_dtype

STANDARD_OPERATIONS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu"}
    | {"Abs", "Erf", "Exp", "Neg", "Reciprocal", "Sqrt", "Tanh"}
    | {"Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Swish"}
)
MAX_INPUTS = 6
MAX_OPERATIONS = 16

_OWN_OPERATIONS: dict[str, Callable[..., Array]] = {
    "Clamp": lambda x, low, high: x.clip(np.float32(low), np.float32(high)),
    # As in QuantizeLinear, NaN becomes the lowest level.
    "RoundToStep": lambda x, step, low: np.fmax(
        np.rint(x / np.float32(step)) * np.float32(step), np.float32(low)
    ),
}
_Bound: TypeAlias = tuple[Callable[..., Array], list[int | Array]]


class Operation(NamedTuple):
    name: str
    operands: tuple[int | float, ...]
    """A float is a constant. An int counts through the inputs and then the earlier results."""
    attributes: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Formula:
    inputs: int
    operations: tuple[Operation, ...]

    def __call__(self, *inputs: Array) -> Array:
        return np.asarray(self.function(*inputs))

    @cached_property
    def function(self) -> Callable[..., Array]:
        """The formula in numpy. For one operation on its inputs, that is the operator itself."""
        bound = [_bind(operation) for operation in self.operations]
        first, operands = bound[0]
        takes_inputs = all(type(x) is int for x in operands) and operands == [*range(self.inputs)]
        return first if takes_inputs and len(bound) == 1 else partial(_interpret, bound)


def _interpret(bound: Sequence[_Bound], *inputs: Array) -> Array:
    values = list(inputs)
    for function, operands in bound:
        arguments = [values[x] if type(x) is int else x for x in operands]
        values.append(np.asarray(function(*arguments)))
    return values[-1]


def _bind(operation: Operation) -> _Bound:
    standard = BUILT_IN.find("", operation.name, NEWEST)
    function = standard.function if standard else _OWN_OPERATIONS[operation.name]
    if operation.attributes:
        function = partial(function, **operation.attributes)
    return function, [x if type(x) is int else np.array(x, np.float32) for x in operation.operands]


@op("Formula", domain=FUSED, shape=broadcast_inputs, dtype=input_dtype, rows=broadcasting)
def evaluate(*inputs: Array, formula: Formula) -> Array:
    return formula(*inputs)
