"""Queued calls, and the choice of those that make the next batch."""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tenserve.serving.budget import Hold
from tenserve.serving.calls import Call
from tenserve.serving.scheduling.joining import Rows, Shape
from tenserve.serving.scheduling.lane import Ticket
from tenserve_engine import Estimate, RunResult


class RowTicket(Ticket):
    """A call in a row lane, and the part of its answer that has been computed."""

    def __init__(
        self,
        call: Call,
        shape: Shape,
        estimate: Estimate,
        hold: Hold,
        place: tuple[int, int],
        now: float,
    ) -> None:
        super().__init__()
        self.call, self.estimate, self.hold, self.arrived = call, estimate, hold, now
        self.place = place
        """Its priority and its turn, which give the queue's order."""
        self.inspects = False
        """Whether it asks for a report, or for values other than the model's outputs."""
        self.needs_thread = False
        self.reserved = 0
        """The bytes that are held for its outputs."""
        self.short_of_room_since = math.inf
        self.started = self.computed = 0.0
        self.restart(shape)

    def restart(self, shape: Shape) -> None:
        self.shape = shape
        self.rows_taken = self.rows_done = self.output_bytes = 0
        self.results: dict[int, RunResult] = {}
        """The results so far, by first row."""

    @property
    def kind(self) -> Hashable:
        return self.shape.kind, self.call.outputs


class Piece(NamedTuple):
    """Some rows of a ticket's call."""

    ticket: RowTicket
    rows: Rows

    @classmethod
    def of(cls, ticket: RowTicket, start: int, stop: int) -> "Piece":
        return cls(ticket, Rows(ticket.call, ticket.shape, start, stop))

    @property
    def is_awaited(self) -> bool:
        return not self.ticket.settled.done() and self.rows.shape is self.ticket.shape


@dataclass(slots=True)
class Batch:
    """The pieces that share one run."""

    pieces: Sequence[Piece]
    rows: int
    size: int
    outputs: frozenset[str]
    """The outputs that any of its calls asks for."""
    memory: int
    """The bytes that its run is known to need."""
    timeout: float = math.inf
    """A time limit of its own, where that is shorter than the model's."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Batch":
        rows = size = memory = 0
        outputs = pieces[0].rows.call.outputs
        for ticket, (call, shape, start, stop) in pieces:
            rows += stop - start
            size += (stop - start) * shape.row_size
            memory += ticket.estimate.peak_bytes * (stop - start) // shape.rows
            if call.outputs is not outputs:
                outputs |= call.outputs
        return cls(pieces, rows, size, outputs, memory)

    @property
    def head(self) -> RowTicket:
        return self.pieces[0].ticket

    @property
    def kind(self) -> Hashable:
        return self.pieces[0].rows.shape.kind, self.outputs

    def abandoned(self) -> bool:
        return all(piece.ticket.settled.done() for piece in self.pieces)

    def halves(self) -> Iterator["Batch"]:
        """Its awaited pieces in two batches or, if it has just one piece, that piece's rows."""
        pieces = [piece for piece in self.pieces if piece.is_awaited]
        if len(self.pieces) == 1:
            ticket, (_, _, start, stop) = pieces[0]
            middle = (start + stop) // 2
            pieces = [Piece.of(ticket, start, middle), Piece.of(ticket, middle, stop)]
        middle = len(pieces) // 2
        for half in filter(None, (pieces[:middle], pieces[middle:])):
            yield replace(Batch.of(half), timeout=self.timeout)


class BatchLimits(NamedTuple):
    """The most that one batch may hold."""

    rows: int
    size: int
    """The total size of its rows, in the unit of `Shape.row_size`."""
    requests: int = sys.maxsize


def next_batch(head: RowTicket, others: Iterable[RowTicket], limits: BatchLimits) -> Batch:
    """The head of a queue, with those behind it that can share its run and fit.

    Only a call that is larger than a batch is cut, into even pieces that run by themselves.
    """
    shape, start = head.shape, head.rows_taken
    left = shape.rows - start
    fitting = max(min(limits.rows, limits.size // shape.row_size), 1)
    if shape.divisible and left > fitting:
        return Batch.of(
            [Piece.of(head, start, start + math.ceil(left / math.ceil(left / fitting)))]
        )
    pieces = [Piece.of(head, start, shape.rows)]
    rows, size = left, left * shape.row_size
    for ticket in () if shape.key is None else others:
        if ticket.shape.key == shape.key:
            left = ticket.shape.rows - ticket.rows_taken
            rows, size = rows + left, size + left * ticket.shape.row_size
            if rows > limits.rows or size > limits.size or len(pieces) == limits.requests:
                break
            pieces.append(Piece.of(ticket, ticket.rows_taken, ticket.shape.rows))
    return Batch.of(pieces)
