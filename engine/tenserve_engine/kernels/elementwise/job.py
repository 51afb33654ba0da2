"""The job and the instruction set of the elementwise interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from tenserve_engine.device.routine import POINTER, Job, Region, Routine, lay_out, optional
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT64, UINT8
from tenserve_engine.ops.fused.formula import MAX_INPUTS

FORMULA_INPUTS = MAX_INPUTS
FORMULA_REGISTERS = 16
FORMULA_BLOCK = 1024
"""A formula works on this many elements at a time, so its registers stay in the L1 cache."""
REGISTER_SIZE = FORMULA_BLOCK + 16
"""The extra cache line keeps the registers out of each other's cache sets."""

# The registers' own blocks come first. Then each register's current address and row stride, and
# the start of the array behind it.
_, PLACES, STRIDES, BASES, _TOTAL = lay_out(
    Region(FORMULA_REGISTERS * REGISTER_SIZE),
    Region(FORMULA_REGISTERS, POINTER),
    Region(FORMULA_REGISTERS, INT64),
    Region(1 + FORMULA_INPUTS, POINTER),
)
REGISTERS = Region(_TOTAL)
"""The scratch memory of the interpreter, which any job with an activation includes."""


@dataclass(frozen=True, kw_only=True)
class FormulaJob(Job):
    """Elementwise work over [outer..., rows, columns], with strides in a table beside it."""

    outer_rank: int
    rows: int
    columns: int
    inputs: int
    block_rows: int
    block_columns: int
    blocks: int
    task_blocks: int
    joins_rows: int
    """Whether a block is copied into one run, because its rows are too short to fill vectors."""
    registers: Region = REGISTERS


_INPUT_NAMES = tuple(f"x{index}" for index in range(FORMULA_INPUTS))
EVALUATE = Routine(
    "kernels.elementwise.native.formula.evaluate",
    FormulaJob,
    program=optional(FLOAT32),
    layout=INT64,
    out=FLOAT32,
    **dict.fromkeys(_INPUT_NAMES, optional(FLOAT32)),
)
COPY_BYTES = Routine(
    "kernels.elementwise.native.copies.copy_bytes",
    FormulaJob,
    layout=INT64,
    out=(INT8, UINT8),
    x0=(INT8, UINT8),
)


def formula_inputs(inputs: Sequence[Array]) -> dict[str, Array]:
    """A formula's inputs as operands of `EVALUATE`."""
    return dict(zip(_INPUT_NAMES, inputs, strict=False))


class Opcode(IntEnum):
    """A formula's instructions. Each has registers `a` and `b` and constants `c` and `d`."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    PRELU = auto()
    SCALE = auto()
    SHIFT = auto()
    DIVIDE_BY = auto()
    DIVIDE_INTO = auto()
    CLAMP = auto()
    LEAKY = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    ERF = auto()
    TANH = auto()
    SIGMOID = auto()
    HARD_SIGMOID = auto()
    HARD_SWISH = auto()
    SWISH = auto()
    GELU = auto()
    GELU_TANH = auto()
    ROUND_TO_STEP = auto()


INSTRUCTION_SIZE = 6
"""The opcode, the target, `a` and `b` as int32, then `c` and `d`. A program starts with a count."""
