"""The verdict on whether a model packs, and the measure of a request that goes with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenserve_engine.ir import Dim, Value, dims
from tenserve_engine.ir.sizes import Ints

_MOST_KNOWN_SHAPES = 2048


class Measure:
    """Finds a request's number of rows and their length from the shapes of its inputs."""

    def __init__(
        self,
        inputs: Sequence[Value],
        extent: tuple[Dim, Dim],
        accepts: Callable[[Sequence[Ints]], bool],
    ) -> None:
        """`accepts` says whether shapes bear out what was assumed when the graph was optimized."""
        self.names = tuple(value.name for value in inputs)
        self._ranks = [value.rank for value in inputs]
        self._extent, self._accepts = extent, accepts
        self._places = [
            (symbol, position, axis)
            for position, value in enumerate(inputs)
            for axis, size in enumerate(value.shape or ())
            if (symbol := dims.as_symbol(size))
        ]
        self._known: dict[tuple[Ints, ...], tuple[int, int] | None] = {}

    @property
    def token_axes(self) -> dict[str, int]:
        symbols = dims.symbols_of(self._extent[1])
        return {self.names[p]: axis for symbol, p, axis in self._places if symbol in symbols}

    def __call__(self, shapes: tuple[Ints, ...]) -> tuple[int, int] | None:
        """None if a request of these shapes must run alone."""
        try:
            return self._known[shapes]
        except KeyError:
            if len(self._known) >= _MOST_KNOWN_SHAPES:
                self._known.clear()
            return self._known.setdefault(shapes, self._measured(shapes))

    def _measured(self, shapes: tuple[Ints, ...]) -> tuple[int, int] | None:
        ranks = zip(self._ranks, map(len, shapes), strict=True)
        if any(wanted not in (None, rank) for wanted, rank in ranks) or not self._accepts(shapes):
            return None
        sizes = {symbol: shapes[position][axis] for symbol, position, axis in self._places}
        try:
            rows, length = (dims.evaluate(size, sizes) for size in self._extent)
        except (ArithmeticError, ValueError):
            return None
        return (rows, length) if rows > 0 and length > 0 else None


@dataclass(frozen=True)
class Packing:
    """Whether requests of unequal length can share a pass, each with the answer it gets alone."""

    packs: bool
    reason: str
    """One sentence; for a no, it names the node that stands in the way."""
    token_axes: Mapping[str, int] = field(default_factory=dict)
    """For each input that has one, the axis whose size sets the number of tokens in a row."""
    _measure: Measure | None = field(default=None, repr=False, compare=False)

    def tokens(self, inputs: Mapping[str, Any]) -> int | None:
        """The tokens in all rows of a request, or None if it must run alone.

        That is so if it is empty, lacks an input, or has inputs that disagree on a size.
        """
        if self._measure is None:
            return None
        shapes = [getattr(inputs.get(name), "shape", ()) for name in self._measure.names]
        extent = self._measure(tuple(shapes))
        return extent and extent[0] * extent[1]
