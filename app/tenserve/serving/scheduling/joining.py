"""Choosing, joining, running and splitting a batch. Nothing here waits or keeps state."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from tenserve.serving.scheduling.tickets import Ticket
from tenserve_engine import Batching, RunResult


class Piece(NamedTuple):
    """Some rows of one request; most often all of them."""

    ticket: Ticket
    start: int
    stop: int


class UnevenOutput(Exception):
    """An output lacks one slice for each row, although the proof said that it would have it."""


@dataclass(slots=True)
class Batch:
    pieces: Sequence[Piece]
    rows: int
    outputs: frozenset[str]
    """All that any of its requests asks for."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Batch":
        rows, outputs = 0, pieces[0].ticket.call.outputs
        for ticket, start, stop in pieces:
            rows += stop - start
            if ticket.call.outputs is not outputs:
                outputs |= ticket.call.outputs
        return cls(pieces, rows, outputs)

    @property
    def head(self) -> Ticket:
        return self.pieces[0].ticket

    @property
    def kind(self) -> Hashable:
        """Batches of one kind cost about the same for each row."""
        return self.head.form, self.outputs

    def abandoned(self) -> bool:
        return all(piece.ticket.future.done() for piece in self.pieces)

    def run(
        self, batching: Batching, run: Callable[[dict[str, Any]], RunResult]
    ) -> list[RunResult]:
        """One result for each piece."""
        head = self.head
        if len(self.pieces) == 1 and self.rows == head.rows:
            return [run(head.call.inputs)]
        inputs = {name: self._join(name, axis) for name, axis in batching.input_axes.items()}
        return self._split(run(inputs), batching)

    def _join(self, name: str, axis: int | None) -> Any:
        if axis is None:
            return self.head.call.inputs[name]
        parts = [
            ticket.call.inputs[name]
            if stop - start == ticket.rows
            else _rows(ticket.call.inputs[name], axis, start, stop)
            for ticket, start, stop in self.pieces
        ]
        return np.concatenate(parts, axis) if len(parts) > 1 else parts[0]

    def _split(self, result: RunResult, batching: Batching) -> list[RunResult]:
        axes = batching.output_axes
        for name, value in result.items():
            shape = (len(value),) if isinstance(value, list) else np.shape(value)
            if (axis := axes[name]) is not None and shape[axis : axis + 1] != (self.rows,):
                raise UnevenOutput(f"output {name!r} has shape {list(shape)} for {self.rows} rows")
        parts = []
        end = 0
        for ticket, start, stop in self.pieces:
            begin, end = end, end + stop - start
            part = RunResult()
            for name, value in result.items():
                if name in ticket.call.outputs:
                    part[name] = _rows(value, axes[name], begin, end)
            parts.append(part)
        return parts


def next_batch(queue: Sequence[Ticket], max_rows: int, max_requests: int) -> Batch:
    """The head of a queue, with those behind it that can share its run and fit.

    Only a request that is larger than a batch is cut, into even pieces that run by themselves.
    """
    head = queue[0]
    start, left = head.rows_taken, head.rows - head.rows_taken
    if not head.divisible or left > max_rows:
        rows = math.ceil(left / math.ceil(left / max_rows))
        return Batch([Piece(head, start, start + rows)], rows, head.call.outputs)
    room = max_rows
    pieces: list[Piece] = []
    for ticket in queue:
        if ticket.divisible and ticket.form == head.form and ticket.shared == head.shared:
            room -= ticket.rows - ticket.rows_taken
            if room < 0 or len(pieces) == max_requests:
                break
            pieces.append(Piece(ticket, ticket.rows_taken, ticket.rows))
    return Batch.of(pieces)


def answer_of(ticket: Ticket, batching: Batching) -> RunResult:
    """A finished request's outputs, joined again if it was cut."""
    if len(ticket.parts) == 1:
        return ticket.parts[0]
    parts, axes = [ticket.parts[row] for row in sorted(ticket.parts)], batching.output_axes
    return RunResult(
        {name: _concatenated([part[name] for part in parts], axes[name]) for name in parts[0]}
    )


def size_of(values: Iterable[Any]) -> int:
    """Roughly the bytes in some values, which may be arrays, sequences or maps."""
    total = 0
    for value in values:
        if isinstance(value, np.ndarray):
            # An empty array is still written as one empty list for each of its rows.
            total += value.nbytes or 3 * math.prod(takewhile(bool, value.shape))
            total += sum(map(len, value.flat)) if value.dtype == object else 0
        elif isinstance(value, list):
            total += size_of(value)
        elif isinstance(value, dict):
            total += 16 * len(value)
    return total


def _rows(value: Any, axis: int | None, start: int, stop: int) -> Any:
    if axis is None:
        return value
    return value[(slice(None),) * axis + (slice(start, stop),)] if axis else value[start:stop]


def _concatenated(values: list[Any], axis: int | None) -> Any:
    if axis is None:
        return values[0]
    if isinstance(values[0], list):
        return [row for value in values for row in value]
    return np.concatenate(values, axis)
