"""The time loop of LSTM and GRU. The inputs' share of every step has been computed beforehand."""

import math
from collections.abc import Callable
from typing import Any

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.maths import sigmoid, tanh
from tenserve_engine.device.jit.pointers import Floats, Int32s, address_of, as_floats, as_table
from tenserve_engine.device.jit.tracing import Term, fma, traced
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.device.routine import Routine
from tenserve_engine.device.target import PANEL
from tenserve_engine.kernels.elementwise.native.copies import fill, gather
from tenserve_engine.kernels.gemm.native.tile import multiply_floats
from tenserve_engine.kernels.recurrent.job import GRU, LSTM, RecurrentJob


@traced
def _lstm_step(size: Term, projected: Term, carried: Term, hidden: Term, cell: Term) -> None:
    for span in spans(size):
        admit, emit, keep, candidate = (
            span.load(projected + size * gate) + span.load(carried + size * gate)
            for gate in range(4)
        )
        state = fma(sigmoid(keep), span.load(cell), sigmoid(admit, tanh(candidate)))
        span.store(cell, state)
        span.store(hidden, sigmoid(emit, tanh(state)))


@traced
def _gru_step(size: Term, projected: Term, carried: Term, hidden: Term, cell: Term) -> None:
    """One GRU step with `linear_before_reset`, which is how every framework exports it."""
    for span in spans(size):
        new, old = ([span.load(x + size * gate) for gate in range(3)] for x in (projected, carried))
        candidate = tanh(new[2] + sigmoid(new[1] + old[1], old[2]))
        span.store(hidden, candidate + sigmoid(new[0] + old[0], span.load(hidden) - candidate))


def _recurrence(declared: Routine, gates: int, step: Callable[..., Any]) -> Callable[..., None]:
    @implements(declared)
    def recur(
        job: RecurrentJob,
        task: int,
        scratch: Floats,
        projected: Floats,
        panels: Floats,
        bias: Floats,
        lengths: Int32s,
        hidden: Floats,
        cell: Floats,
        out: Floats,
    ) -> None:
        """`projected` is [step, row, direction, gate, unit]. The two states change in place."""
        size, width = job.hidden, gates * job.hidden
        direction, first = task % job.directions, task // job.directions * job.task_rows
        rows, panel_size = min(job.task_rows, job.batch - first), size * PANEL
        weights = panels + direction * ((width + PANEL - 1) // PANEL) * panel_size
        states = (direction * job.batch + first) * size
        table, carried, nothing = as_table(scratch + job.table), scratch + job.carried, as_floats(0)
        for row in range(rows):
            table[row] = hidden + states + row * size
        for count in range(job.steps):
            time = job.steps - 1 - count if direction or job.first_is_reversed else count
            for column in range(0, width, PANEL):
                panel = weights + column * size
                multiply_floats(
                    rows, min(PANEL, width - column), table, 0, 1, 0, size,
                    panel, PANEL, panel, carried + column, width, 0,
                    bias + direction * width + column, nothing, -math.inf, math.inf,
                )  # fmt: skip
            for row in range(rows):
                result = out + time * job.directions * job.batch * size + states + row * size
                if address_of(lengths) and time >= lengths[first + row]:
                    fill(result, size, 0.0)
                else:
                    new = (
                        projected
                        + ((time * job.batch + first + row) * job.directions + direction) * width
                    )
                    step(size, new, carried + row * width, table[row], cell + states + row * size)
                    gather(1, size, table[row], 0, 1, result, 0)

    return recur


lstm = _recurrence(LSTM, 4, _lstm_step)
gru = _recurrence(GRU, 3, _gru_step)
