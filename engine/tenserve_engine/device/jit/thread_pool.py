"""Shares a kernel's tasks between the calling thread and whichever workers turn up.

There is no barrier: the caller starts at once and withdraws the offer from any worker that has
not taken it by the end, so a sleeping or descheduled worker costs nothing.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tenserve_engine.device.jit.compiler import inlined, routine
from tenserve_engine.device.jit.pointers import NUMBA_TYPES, Ints, address_of, as_ints
from tenserve_engine.device.routine import COMMAND_SIZE, MAX_OPERANDS, Crew, Mailbox

IDLE, OFFERED, BUSY, ASLEEP = range(4)
# Long enough to bridge the Python between two kernels; each try also offers the core to others.
_TRIES_BEFORE_SLEEP = 1500

_CODE, _JOB, _OPERANDS = range(3)
# What the threads of a launch share. The counter of tasks has a cache line to itself.
_NEXT_TASK, _COMMAND, _CREW = 8, 24, 25

# Where CPython and numpy keep these is part of their ABIs, in 8-byte words.
_OBJECT_HEADER = object.__basicsize__ // 8
_TUPLE_LENGTH, _TUPLE_ITEMS = _OBJECT_HEADER, tuple.__basicsize__ // 8
_ARRAY_DATA = _OBJECT_HEADER

_WORD = ir.IntType(64)
_yield_core = types.ExternalFunction("sched_yield", types.int32())
_read = types.ExternalFunction("read", types.int64(types.int64, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int64, types.int64, types.int64))


@routine
def enqueue(command: Ints, code: int, job: Ints, operands: Ints, none: int) -> None:
    """`operands` is a Python tuple of arrays and of `none`."""
    command[_CODE], command[_JOB] = code, address_of(job)
    for index in range(operands[_TUPLE_LENGTH]):
        array = operands[_TUPLE_ITEMS + index]
        command[_OPERANDS + index] = 0 if array == none else as_ints(array)[_ARRAY_DATA]


@routine
def drain(commands: Ints, count: int, crew: Ints) -> None:
    for index in range(count):
        _launch(commands + index * COMMAND_SIZE, crew)


@routine
def perform(script: Ints, count: int, bases: Ints, crew: Ints) -> None:
    """`script` is a numpy array. Each row is a command, then for each operand the index of the
    array in the tuple `bases` that it is an offset into, or -1 if it is an address."""
    command = _stack_words()
    for index in range(count):
        row = as_ints(script[_ARRAY_DATA]) + index * (COMMAND_SIZE + MAX_OPERANDS)
        command[_CODE], command[_JOB] = row[_CODE], row[_JOB]
        for operand in range(MAX_OPERANDS):
            base = row[COMMAND_SIZE + operand]
            start = 0 if base < 0 else as_ints(bases[_TUPLE_ITEMS + base])[_ARRAY_DATA]
            command[_OPERANDS + operand] = start + row[_OPERANDS + operand]
        _launch(command, crew)


@inlined
def _launch(command: Ints, crew: Ints) -> None:
    shared, job = _stack_words(), as_ints(command[_JOB])
    shared[_NEXT_TASK], shared[_COMMAND], shared[_CREW] = 0, address_of(command), address_of(crew)
    invited = min(crew[Crew.WORKERS.value], job[0] - 1)
    for worker in range(invited):
        mailbox = as_ints(crew[Crew.MAILBOXES.value + worker])
        mailbox[Mailbox.LAUNCH.value] = address_of(shared)
        mailbox[Mailbox.SEAT.value] = worker + 1
        if _exchange(mailbox, OFFERED) == ASLEEP:
            _write(mailbox[Mailbox.WRITE_END.value], address_of(mailbox), 1)
    _take_tasks(shared, 0)
    for worker in range(invited):
        mailbox = as_ints(crew[Crew.MAILBOXES.value + worker])
        while _replace(mailbox, OFFERED, IDLE) == BUSY:
            _yield_core()


@routine
def serve(mailbox: Ints) -> None:
    """A worker thread's whole life."""
    byte = _stack_words()
    tries = 0
    while tries >= 0:
        if _replace(mailbox, OFFERED, BUSY) == OFFERED:
            _take_tasks(as_ints(mailbox[Mailbox.LAUNCH.value]), mailbox[Mailbox.SEAT.value])
            _exchange(mailbox, IDLE)
            tries = 0
        elif tries < _TRIES_BEFORE_SLEEP:
            _yield_core()
            tries += 1
        else:
            tries = 0
            # A signal may end the read early, leaving the state as it was.
            if _replace(mailbox, IDLE, ASLEEP) != OFFERED:
                closed = _read(mailbox[Mailbox.READ_END.value], address_of(byte), 64) == 0
                tries = -1 if closed else 0


@inlined
def _take_tasks(shared: Ints, seat: int) -> None:
    crew, command = as_ints(shared[_CREW]), as_ints(shared[_COMMAND])
    tasks = as_ints(command[_JOB])[0]
    scratch = crew[Crew.SCRATCH.value] + seat * crew[Crew.SCRATCH_STRIDE.value]
    task = _add(shared + _NEXT_TASK, 1)
    while task < tasks:
        _run_task(command, task, scratch)
        task = _add(shared + _NEXT_TASK, 1)


def _atomic(operation: str) -> Any:
    """A read-modify-write of the first word, which returns what was there."""

    def declare(_: Any, pointer: Any, operand: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, *values, "seq_cst")

        return types.int64(pointer, types.int64), emit

    return intrinsic(declare)


def _declare_replace(_: Any, pointer: Any, expected: Any, new: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst", "seq_cst"), 0)

    return types.int64(pointer, types.int64, types.int64), emit


def _declare_stack_words(_: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        return cgutils.alloca_once(builder, _WORD, size=_CREW + 1)

    return NUMBA_TYPES[Ints](), emit


def _declare_run_task(_: Any, command: Any, task: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def word(index: int) -> Any:
            return builder.load(builder.gep(values[0], [_WORD(index)]))

        # C lets a kernel ignore the operands that it does not declare.
        arguments = [word(_JOB), *values[1:], *(word(_OPERANDS + i) for i in range(MAX_OPERANDS))]
        kernel = ir.FunctionType(ir.VoidType(), [_WORD] * len(arguments))
        builder.call(builder.inttoptr(word(_CODE), kernel.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.void(command, types.int64, types.int64), emit


_add, _exchange = _atomic("add"), _atomic("xchg")
_replace = intrinsic(_declare_replace)
_stack_words = intrinsic(_declare_stack_words)
_run_task = intrinsic(_declare_run_task)
