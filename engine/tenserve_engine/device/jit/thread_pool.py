"""Shares a launch's tasks between the calling thread and whichever workers turn up.

There is no barrier: the caller starts at once and withdraws its offer from any worker that has
not taken it by the end, so a sleeping or descheduled worker costs nothing.

Each thread starts on its own part of the tasks, and then helps with the others'. So from layer to
layer it keeps to the same rows, which are in its own cache.

A mailbox goes from IDLE to CLAIMED to OFFERED by a caller, to BUSY and DONE by its worker, and
back to IDLE by the same caller. So several runs can share the workers without a lock.
"""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tenserve_engine.device.jit.compiler import inlined, routine
from tenserve_engine.device.jit.float_mode import FLUSH_SUBNORMALS, float_mode, set_float_mode
from tenserve_engine.device.jit.pointers import NUMBA_TYPES, Ints, address_of, as_ints
from tenserve_engine.device.routine import MAX_OPERANDS, Job, struct_fields
from tenserve_engine.device.thread_pool import COMMAND_SIZE, MAILBOX_SIZE, Mailbox, Team

IDLE, CLAIMED, OFFERED, BUSY, DONE = range(5)
# Long enough to bridge the Python between two kernels; each try also offers the core to others.
_TRIES_BEFORE_SLEEP = 1500

_CODE, _JOB, _OPERANDS = range(3)
_TASKS, _KEEPS_SUBNORMALS = map(list(struct_fields(Job)).index, ("tasks", "keeps_subnormals"))
# What the threads of a launch share. Each part's next task has a pair of cache lines to itself.
_COMMAND, _TEAM, _PARTS = range(3)
_PART_STRIDE, _MOST_PARTS = 16, 32

# Where CPython and numpy keep these is part of their ABIs, in 8-byte words.
_OBJECT_HEADER = object.__basicsize__ // 8
_TUPLE_LENGTH, _TUPLE_ITEMS = _OBJECT_HEADER, tuple.__basicsize__ // 8
_ARRAY_DATA = _OBJECT_HEADER

_WORD = ir.IntType(64)
_MONOTONIC = time.CLOCK_MONOTONIC
_yield_core = types.ExternalFunction("sched_yield", types.int32())
_read = types.ExternalFunction("read", types.int64(types.int64, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int64, types.int64, types.int64))
_read_clock = types.ExternalFunction("clock_gettime", types.int32(types.int64, types.int64))


@routine
def enqueue(command: Ints, code: int, job: Ints, operands: Ints, none: int) -> None:
    """Write one command. `operands` is a Python tuple of arrays and of `none`."""
    command[_CODE], command[_JOB] = code, address_of(job)
    for index in range(operands[_TUPLE_LENGTH]):
        array = operands[_TUPLE_ITEMS + index]
        command[_OPERANDS + index] = 0 if array == none else as_ints(array)[_ARRAY_DATA]


@routine
def drain(commands: Ints, count: int, team: Ints) -> None:
    """Run queued commands until all are done or the team's time slice ends."""
    started = _nanoseconds(team)
    for index in range(team[Team.FINISHED.value], count):
        launch(commands + index * COMMAND_SIZE, team)
        team[Team.FINISHED.value] = index + 1
        if _nanoseconds(team) - started > team[Team.SLICE.value]:
            break


@routine
def replay(script: Ints, count: int, bases: Ints, team: Ints) -> None:
    """Run a tape's commands until all are done or the team's time slice ends.

    `script` is a numpy array. Each row is a command, then for each operand the index of the array
    in the tuple `bases` that it is an offset into, or -1 if it is an address.
    """
    command, started = _stack_words(), _nanoseconds(team)
    for index in range(team[Team.FINISHED.value], count):
        row = as_ints(script[_ARRAY_DATA]) + index * (COMMAND_SIZE + MAX_OPERANDS)
        command[_CODE], command[_JOB] = row[_CODE], row[_JOB]
        for operand in range(MAX_OPERANDS):
            base = row[COMMAND_SIZE + operand]
            start = 0 if base < 0 else as_ints(bases[_TUPLE_ITEMS + base])[_ARRAY_DATA]
            command[_OPERANDS + operand] = start + row[_OPERANDS + operand]
        launch(command, team)
        team[Team.FINISHED.value] = index + 1
        if _nanoseconds(team) - started > team[Team.SLICE.value]:
            break


@inlined
def _nanoseconds(team: Ints) -> int:
    """The monotonic clock, which stands still for a team that has no time slice."""
    if not team[Team.SLICE.value]:
        return 0
    now: Ints = _stack_words()
    _read_clock(_MONOTONIC, address_of(now))
    return now[0] * 1_000_000_000 + now[1]


@routine
def launch(command: Ints, team: Ints) -> None:
    """Run one command on the calling thread and on as many idle workers as the team may use."""
    shared, pool, invited = (
        _stack_words(),
        as_ints(team[Team.POOL.value]),
        team + Team.INVITED.value,
    )
    share, tasks = as_ints(team[Team.SHARE.value])[0], as_ints(command[_JOB])[_TASKS]
    wanted, workers = min(team[Team.SEATS.value], share, tasks) - 1, pool[0]
    parts = max(min(wanted + 1, _MOST_PARTS), 1)
    shared[_COMMAND], shared[_TEAM], shared[_PARTS] = address_of(command), address_of(team), parts
    for part in range(parts):
        shared[(1 + part) * _PART_STRIDE] = part * tasks // parts
    # The search starts at the last launch's first worker, whose caches hold this run's data.
    count, worker = 0, invited[0]
    for _ in range(workers if wanted > 0 else 0):
        mailbox = pool + (1 + worker) * MAILBOX_SIZE
        if _replace(mailbox, IDLE, CLAIMED) == IDLE:
            invited[count] = worker
            count += 1
            mailbox[Mailbox.LAUNCH.value], mailbox[Mailbox.SEAT.value] = address_of(shared), count
            _exchange(mailbox, OFFERED)
            if _exchange(mailbox + Mailbox.IS_ASLEEP.value, 0):
                _write(mailbox[Mailbox.WRITE_END.value], address_of(mailbox), 1)
            if count == wanted:
                break
        worker = worker + 1 if worker + 1 < workers else 0
    take_tasks(shared, 0)
    for index in range(count):
        mailbox = pool + (1 + invited[index]) * MAILBOX_SIZE
        if _replace(mailbox, OFFERED, IDLE) != OFFERED:
            while _replace(mailbox, DONE, IDLE) != DONE:
                _yield_core()


@routine
def serve(mailbox: Ints) -> None:
    """A worker thread's whole life: take offers, spin for a while, and then sleep on the pipe."""
    is_asleep, wake_ups = mailbox + Mailbox.IS_ASLEEP.value, _stack_words()
    tries = 0
    while True:
        if _replace(mailbox, OFFERED, BUSY) == OFFERED:
            take_tasks(as_ints(mailbox[Mailbox.LAUNCH.value]), mailbox[Mailbox.SEAT.value])
            _exchange(mailbox, DONE)
            tries = 0
        elif tries < _TRIES_BEFORE_SLEEP:
            _yield_core()
            tries += 1
        else:
            # A caller offers and then reads the flag, so one of us always sees the other.
            _exchange(is_asleep, 1)
            is_offered = _add(mailbox, 0) == OFFERED
            if not is_offered and not _read(
                mailbox[Mailbox.READ_END.value], address_of(wake_ups), 64
            ):
                return  # The pipe was closed.
            _exchange(is_asleep, 0)
            tries = 0


@routine
def take_tasks(shared: Ints, seat: int) -> None:
    """Run tasks until none is left or the run's share falls below this seat."""
    team, command = as_ints(shared[_TEAM]), as_ints(shared[_COMMAND])
    job, share = as_ints(command[_JOB]), as_ints(team[Team.SHARE.value])
    scratch = team[Team.SCRATCH.value] + seat * team[Team.SCRATCH_STRIDE.value]
    mode = float_mode()
    set_float_mode(mode & ~FLUSH_SUBNORMALS if job[_KEEPS_SUBNORMALS] else mode | FLUSH_SUBNORMALS)
    parts = shared[_PARTS]
    for turn in range(parts):
        part = (seat + turn) % parts
        next_task, stop = shared + (1 + part) * _PART_STRIDE, (part + 1) * job[_TASKS] // parts
        while seat < share[0]:
            task = _add(next_task, 1)
            if task >= stop:
                break
            _run_task(command, task, scratch)
    set_float_mode(mode)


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
        return cgutils.alloca_once(builder, _WORD, size=(1 + _MOST_PARTS) * _PART_STRIDE)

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
