"""Conditions on sizes that shape rules rely on, and that each run is checked against.

Some shapes are simple only for ordinary sizes. A size that is computed for a Reshape is itself
unless it is 0, and a Slice that ends at a billion takes a whole axis unless that is longer. Fusion
needs the simple form, so a rule may use it once the condition has been recorded here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tenserve_engine.ir import dims
from tenserve_engine.ir.dims import Dim
from tenserve_engine.ir.graph import Value
from tenserve_engine.ir.sizes import Ints

_recording: ContextVar["Assumptions | None"] = ContextVar("assumptions", default=None)


class Assumptions:
    """What the analysis of one graph has assumed about the sizes of these inputs.

    With no inputs nothing can be assumed, and every inferred shape is right for all sizes.
    """

    def __init__(self, inputs: Sequence[Value] = ()) -> None:
        self._places = {
            symbol: (position, axis)
            for position, value in enumerate(inputs)
            for axis, size in enumerate(value.shape or ())
            if (symbol := dims.as_symbol(size))
        }
        self._nonnegative: set[Dim] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Collect what the shape rules that run inside this block assume."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def add(self, sizes: Sequence[Dim]) -> bool:
        """Assume that none of these is negative, if the inputs' shapes can show that."""
        checkable = dims.symbols_of(*sizes) <= self._places.keys()
        if checkable:
            self._nonnegative.update(sizes)
        return checkable

    def hold(self, shapes: Sequence[Ints]) -> bool:
        """Whether inputs of these shapes, one for each, meet every assumption."""
        try:
            places = ((s, self._places[s]) for s in dims.symbols_of(*self._nonnegative))
            sizes = {symbol: shapes[position][axis] for symbol, (position, axis) in places}
            return all(dims.evaluate(size, sizes) >= 0 for size in self._nonnegative)
        except (ArithmeticError, LookupError, ValueError):
            return False


def assume_nonnegative(*sizes: Dim) -> bool:
    """Whether a rule may rely on all of these being 0 or more.

    Outside `Assumptions.recording` nothing is checked later, so the shapes that follow may
    describe a model but must not decide its answers.
    """
    uncertain = [size for size in sizes if not dims.is_nonnegative(size)]
    if any(dims.is_nonnegative(-size - 1) for size in uncertain):
        return False
    assumptions = _recording.get()
    return dims.is_determined(*uncertain) if assumptions is None else assumptions.add(uncertain)


def assume_equal(first: Dim, *others: Dim) -> bool:
    """Whether a rule may rely on all of these being equal."""
    return assume_nonnegative(*(gap for size in others for gap in (first - size, size - first)))
