"""Chains of elementwise operators, interpreted a cache-sized block at a time.

Register 0 is the output, the inputs follow, and the rest are scratch. Each is a pointer and the
stride between its rows.
"""

from collections.abc import Callable

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements, inlined, routine
from tenserve_engine.device.jit.pointers import (
    Floats,
    Ints,
    Table,
    address_of,
    as_int32s,
    as_ints,
    as_table,
)
from tenserve_engine.device.jit.tracing import (
    Term,
    at_least,
    at_most,
    cases,
    fma,
    lanewise,
    loop,
    traced,
    where,
)
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.kernels.elementwise.job import (
    BASES,
    EVALUATE,
    FORMULA_BLOCK,
    FORMULA_INPUTS,
    FORMULA_REGISTERS,
    INSTRUCTION_SIZE,
    PLACES,
    REGISTER_SIZE,
    STRIDES,
    FormulaJob,
    Opcode,
)
from tenserve_engine.kernels.elementwise.native.copies import gather


def _hard_sigmoid(a: Term, slope: Term, shift: Term) -> Term:
    return maths.clamp(fma(a, slope, shift), 0.0, 1.0)


def _round_to_step(a: Term, step: Term, low: Term) -> Term:
    """NaN becomes `low`."""
    rounded = maths.round_half_even(a / step) * step
    return where(rounded > low, rounded, low)


_MEANINGS: dict[Opcode, Callable[[Term, Term, Term, Term], Term]] = {
    Opcode.ADD: lambda a, b, c, d: a + b,
    Opcode.SUBTRACT: lambda a, b, c, d: a - b,
    Opcode.MULTIPLY: lambda a, b, c, d: a * b,
    Opcode.DIVIDE: lambda a, b, c, d: a / b,
    Opcode.MINIMUM: lambda a, b, c, d: where(b.equals(b), at_most(a, b), b),
    Opcode.MAXIMUM: lambda a, b, c, d: where(b.equals(b), at_least(a, b), b),
    Opcode.PRELU: lambda a, b, c, d: where(a < 0.0, a * b, a),
    Opcode.SCALE: lambda a, b, c, d: a * c,
    Opcode.SHIFT: lambda a, b, c, d: fma(a, c, d),
    Opcode.DIVIDE_BY: lambda a, b, c, d: a / c,
    Opcode.DIVIDE_INTO: lambda a, b, c, d: c / a,
    Opcode.CLAMP: lambda a, b, c, d: maths.clamp(a, c, d),
    Opcode.LEAKY: lambda a, b, c, d: where(a < 0.0, a * c, a),
    Opcode.ABS: lambda a, b, c, d: lanewise("fabs", a),
    Opcode.SQRT: lambda a, b, c, d: lanewise("sqrt", a),
    Opcode.EXP: lambda a, b, c, d: maths.exp(a),
    Opcode.ERF: lambda a, b, c, d: maths.erf(a),
    Opcode.TANH: lambda a, b, c, d: maths.tanh(a),
    Opcode.SIGMOID: lambda a, b, c, d: maths.sigmoid(a),
    Opcode.HARD_SIGMOID: lambda a, b, c, d: _hard_sigmoid(a, c, d),
    Opcode.HARD_SWISH: lambda a, b, c, d: a * _hard_sigmoid(a, c, d),
    Opcode.SWISH: lambda a, b, c, d: maths.sigmoid(a * c, a),
    Opcode.GELU: lambda a, b, c, d: maths.gelu(a, "none"),
    Opcode.GELU_TANH: lambda a, b, c, d: maths.gelu(a, "tanh"),
    Opcode.ROUND_TO_STEP: lambda a, b, c, d: _round_to_step(a, c, d),
}

# These wait on their own results, so more vectors are kept in flight.
_LONG_CHAINS = {Opcode.EXP, Opcode.SIGMOID, Opcode.SWISH, Opcode.GELU, Opcode.GELU_TANH}


@traced
def _apply(
    opcode: Term,
    rows: Term,
    columns: Term,
    places: Term,
    strides: Term,
    target: Term,
    a: Term,
    b: Term,
    c: Term,
    d: Term,
) -> None:
    registers = [(places[register], strides[register]) for register in (target, a, b)]
    for choice in cases(opcode, list(Opcode)):
        with loop(0, rows) as row:
            out, left, right = (place + stride * row for place, stride in registers)
            for span in spans(columns, 4 if choice in _LONG_CHAINS else 2):
                span.store(out, _MEANINGS[choice](span.load(left), span.load(right), c, d))


@routine
def interpret(program: Floats, rows: int, columns: int, places: Table, strides: Ints) -> None:
    for index in range(as_int32s(program)[0]):
        constants = program + 1 + index * INSTRUCTION_SIZE
        fields = as_int32s(constants)
        _apply(
            fields[0], rows, columns, places, strides,
            fields[1], fields[2], fields[3], constants[4], constants[5],
        )  # fmt: skip


@inlined
def _registers(scratch: Floats, columns: int) -> tuple[Table, Ints]:
    """Point every register at its own block of scratch."""
    places = as_table(scratch + PLACES)
    strides = as_ints(scratch + STRIDES)
    for register in range(FORMULA_REGISTERS):
        places[register] = scratch + register * REGISTER_SIZE
        strides[register] = columns
    return places, strides


@routine
def activate(
    program: Floats, rows: int, columns: int, out: Floats, stride: int, scratch: Floats
) -> None:
    """Apply a formula of one input to a block that a kernel has just written.

    `scratch` is the caller's `REGISTERS` region.
    """
    if stride == columns:
        rows, columns = 1, rows * columns
    width = min(columns, FORMULA_BLOCK)
    height = FORMULA_BLOCK // width
    places, strides = _registers(scratch, width)
    strides[0] = strides[1] = stride
    for row in range(0, rows, max(height, 1)):
        for column in range(0, columns, max(width, 1)):
            places[0] = places[1] = out + row * stride + column
            interpret(
                program, min(height, rows - row), min(width, columns - column), places, strides
            )


@implements(EVALUATE)
def evaluate(
    job: FormulaJob,
    task: int,
    scratch: Floats,
    program: Floats,
    layout: Ints,
    out: Floats,
    x0: Floats,
    x1: Floats,
    x2: Floats,
    x3: Floats,
    x4: Floats,
    x5: Floats,
) -> None:
    """`layout` holds the outer sizes, then each operand's outer, row and column strides.

    With no program, this copies its one input.
    """
    places, strides = _registers(scratch + job.registers, job.block_columns)
    bases = as_table(scratch + job.registers + BASES)
    bases[0], bases[1], bases[2], bases[3] = out, x0, x1, x2
    bases[4], bases[5], bases[FORMULA_INPUTS] = x3, x4, x5
    across = (job.columns + job.block_columns - 1) // job.block_columns
    down = (job.rows + job.block_rows - 1) // job.block_rows
    for block in range(task * job.task_blocks, min((task + 1) * job.task_blocks, job.blocks)):
        column = block % across * job.block_columns
        row = block // across % down * job.block_rows
        rows = min(job.block_rows, job.rows - row)
        columns = min(job.block_columns, job.columns - column)
        for register in range(job.inputs + 1):
            steps = layout + job.outer_rank + register * (job.outer_rank + 2)
            row_stride, column_stride = steps[job.outer_rank], steps[job.outer_rank + 1]
            start = row * row_stride + column * column_stride
            outer = block // (across * down) if job.outer_rank else 0
            for axis in range(job.outer_rank - 1, -1, -1):
                start += outer % layout[axis] * steps[axis]
                outer //= layout[axis]
            source = bases[register] + start
            if register and not address_of(program):
                gather(rows, columns, source, row_stride, column_stride, places[0], strides[0])
            elif column_stride == 1 and (row_stride == columns or not job.joins_rows):
                places[register], strides[register] = source, row_stride
            else:
                copy = places[register]
                gather(rows, columns, source, row_stride, column_stride, copy, job.block_columns)
        if job.joins_rows:
            rows, columns = 1, rows * columns
        if address_of(program):
            interpret(program, rows, columns, places, strides)
