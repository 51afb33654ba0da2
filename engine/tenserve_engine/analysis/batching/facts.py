"""What the proof knows of a value: how it relates to the rows of the batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, TypeAlias

from tenserve_engine.ir import (
    Array,
    Dim,
    MapType,
    Node,
    SequenceType,
    Shape,
    TensorType,
    Value,
    ValueType,
    dims,
)


class Refusal(Exception):
    """The proof cannot go on. The message is the reason that users see."""

    @classmethod
    def at(cls, node: Node, predicate: str) -> Refusal:
        return cls(f"{node!r} {predicate}")


@dataclass(frozen=True, slots=True)
class Shared:
    """The same whatever the rows are and however many there are."""


@dataclass(frozen=True, slots=True)
class Rows:
    """Seen as [outer, batch, rest], the axis holds what each request alone gives, side by side.

    No other dimension depends on the batch.
    """

    axis: int
    outer: Dim | None = 1
    """None if all slices along the axis are equal, so that any factor fits."""


@dataclass(frozen=True, slots=True)
class Counts:
    """Shape arithmetic that mentions the size of the batch. Its elements are known."""


@dataclass(frozen=True, slots=True)
class RowNumbers:
    """Indices that hold `stride` times the number of their row along the axis."""

    axis: int
    stride: Dim = 1
    shifted: bool = False
    """Shared offsets, none of them negative, have been added."""
    in_tuples: bool = False
    """Only the first entry on the last axis is a row number. The others are ordinary rows."""


@dataclass(frozen=True, slots=True)
class Mixed:
    """Any use of it ends the proof."""

    reason: str
    has_shape: bool = False
    """Its node is sure to run on any number of rows, so its shape may still be read."""


SHARED: Final = Shared()
COUNTS: Final = Counts()

Role: TypeAlias = Shared | Rows | Counts | RowNumbers | Mixed


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """A value's role and type on one path through the graph, as it crosses a subgraph's edge."""

    role: Role
    type: ValueType | None
    elements: Array | None = None

    @classmethod
    def of(cls, value: Value, role: Role) -> Fact:
        return cls(role, value.type, value.contents)

    @property
    def shape(self) -> Shape | None:
        return self.type.shape if isinstance(self.type, TensorType) else None


class Batch:
    """The symbol for the number of rows, and which other sizes are known not to depend on them."""

    def __init__(self) -> None:
        self.size = dims.symbol("batch")
        self.conditions: list[tuple[Dim, Dim]] = []
        """Pairs of sizes that the proof takes to be equal. Each request is checked for them."""
        self._settled: set[dims.Symbol] = set()

    def sways(self, *sizes: Dim) -> bool:
        """Whether any of these sizes may depend on the rows or on their number."""
        return any(
            symbol in self.size.symbols or (symbol.opaque and symbol not in self._settled)
            for symbol in dims.symbols_of(*sizes)
        )

    def per_row(self, size: Dim) -> Dim | None:
        """The factor by which `size` is a multiple of the number of rows, if it is one."""
        if size == self.size:
            return 1
        factor = size // self.size
        return None if factor == 0 or self.sways(factor) else factor

    def settle(self, sizes: Iterable[Dim]) -> None:
        """Record that the unknowns in these sizes are the same for every batch."""
        self._settled.update(symbol for symbol in dims.symbols_of(*sizes) if symbol.opaque)

    def some_size(self, *, nonnegative: bool = True) -> Dim:
        """A new unknown that is the same for every batch."""
        size = dims.unknown(nonnegative=nonnegative)
        self.settle([size])
        return size


def is_list_of_maps(value_type: ValueType | None) -> bool:
    """Such a list, which ZipMap makes, counts as having one axis with a map for each row."""
    return isinstance(value_type, SequenceType) and isinstance(value_type.element, MapType)


def symbolic_elements(value: Value) -> Iterable[Dim]:
    known = value.elements
    return known.flat if known is not None and known.dtype == object else ()
