"""Translates a formula into the instructions of the elementwise kernel."""

import math
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.kernels.elementwise.job import FORMULA_INPUTS, FORMULA_REGISTERS, Opcode
from tenserve_engine.ops.fused.formula import Formula, Operation


class _Instruction(NamedTuple):
    opcode: Opcode
    c: float = 0.0
    d: float = 0.0


_UNARY: dict[str, Callable[[Mapping[str, Any]], _Instruction]] = {
    "Abs": lambda _: _Instruction(Opcode.ABS),
    "Clamp": lambda a: _Instruction(Opcode.CLAMP, a["low"], a["high"]),
    "Erf": lambda _: _Instruction(Opcode.ERF),
    "Exp": lambda _: _Instruction(Opcode.EXP),
    "Gelu": lambda a: _Instruction(Opcode.GELU if a["approximate"] == "none" else Opcode.GELU_TANH),
    "HardSigmoid": lambda a: _Instruction(Opcode.HARD_SIGMOID, a["alpha"], a["beta"]),
    "HardSwish": lambda _: _Instruction(Opcode.HARD_SWISH, 1 / 6, 0.5),
    "LeakyRelu": lambda a: _Instruction(Opcode.LEAKY, a["alpha"]),
    "Neg": lambda _: _Instruction(Opcode.SCALE, -1.0),
    "Reciprocal": lambda _: _Instruction(Opcode.DIVIDE_INTO, 1.0),
    "Relu": lambda _: _Instruction(Opcode.CLAMP, 0.0, math.inf),
    "RoundToStep": lambda a: _Instruction(Opcode.ROUND_TO_STEP, a["step"], a["low"]),
    "Sigmoid": lambda _: _Instruction(Opcode.SIGMOID),
    "Sqrt": lambda _: _Instruction(Opcode.SQRT),
    "Swish": lambda a: _Instruction(Opcode.SWISH, a["alpha"]),
    "Tanh": lambda _: _Instruction(Opcode.TANH),
}
_BINARY = {
    "Add": Opcode.ADD,
    "Sub": Opcode.SUBTRACT,
    "Mul": Opcode.MULTIPLY,
    "Div": Opcode.DIVIDE,
    "Min": Opcode.MINIMUM,
    "Max": Opcode.MAXIMUM,
    "PRelu": Opcode.PRELU,
}
# By the operator and the position of its constant operand.
_WITH_CONSTANT: dict[tuple[str, int], Callable[[float], _Instruction]] = {
    **{("Add", i): lambda c: _Instruction(Opcode.SHIFT, 1.0, c) for i in (0, 1)},
    **{("Mul", i): lambda c: _Instruction(Opcode.SCALE, c) for i in (0, 1)},
    **{("Min", i): lambda c: _Instruction(Opcode.CLAMP, -math.inf, c) for i in (0, 1)},
    **{("Max", i): lambda c: _Instruction(Opcode.CLAMP, c, math.inf) for i in (0, 1)},
    ("Sub", 0): lambda c: _Instruction(Opcode.SHIFT, -1.0, c),
    ("Sub", 1): lambda c: _Instruction(Opcode.SHIFT, 1.0, -c),
    ("Div", 0): lambda c: _Instruction(Opcode.DIVIDE_INTO, c),
    ("Div", 1): lambda c: _Instruction(Opcode.DIVIDE_BY, c),
    ("PRelu", 1): lambda c: _Instruction(Opcode.LEAKY, c),
}
_MAGNIFIERS = {"Div", "Exp", "Reciprocal", "Sqrt"}


@lru_cache(maxsize=1024)
def program_of(formula: Formula) -> Array:
    """The formula as bytecode, with its intermediate results given to registers."""
    assert formula.inputs <= FORMULA_INPUTS
    operations = formula.operations
    last_use = {
        x: index for index, o in enumerate(operations) for x in o.operands if type(x) is int
    }
    registers = list(range(1, formula.inputs + 1))
    free = list(range(FORMULA_REGISTERS - 1, formula.inputs, -1))
    code = [struct.pack("i", len(operations))]
    for index, operation in enumerate(operations):
        read = [x for x in operation.operands if type(x) is int]
        free += {registers[x] for x in read if x >= formula.inputs and last_use[x] == index}
        registers.append(0 if index == len(operations) - 1 else free.pop())
        opcode, c, d = _instruction(operation)
        operands = registers[-1], registers[read[0]], registers[read[-1]]
        code.append(struct.pack("4i2f", opcode, *operands, c, d))
    return np.frombuffer(b"".join(code), np.float32)


def needs_subnormals(formula: Formula) -> bool:
    """Whether flushing subnormals could do more than round: 0/0, or the logarithm of a 0."""
    return any(o.name in _MAGNIFIERS for o in formula.operations)


def bounds_of(formula: Formula) -> tuple[float, float] | None:
    """The limits of a formula that only clamps, which products do in their registers."""
    first = _instruction(formula.operations[0])
    return first[1:] if len(formula.operations) == 1 and first.opcode == Opcode.CLAMP else None


def _instruction(operation: Operation) -> _Instruction:
    if operation.name in _UNARY:
        return _UNARY[operation.name](dict(operation.attributes))
    for position, operand in enumerate(operation.operands):
        if type(operand) is float:
            return _WITH_CONSTANT[operation.name, position](operand)
    return _Instruction(_BINARY[operation.name])
