"""Checks what a decoder computes from lengths alone: masks, positions and tables of angles.

Exporters spell these in endless ways, so they are evaluated and not matched. A mask must be
causal, within a window or none, and any other value must have one slice for each token that
depends on its position alone. Both are checked at lengths that span the context, and on both
sides of each number in the graph that a length could be compared with.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.analysis.shapes import RULE_FAILURES
from tenserve_engine.ir import Array, Dim, Graph, Node, Value, dims
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ops import Registry

# A mask term this low leaves a key no weight in float32.
_HIDDEN = -1e4
# Long enough to show what a graph does only for prompts.
_LONG_PROMPT = 300
# A prompt's mask takes the square of its length, so larger thresholds are tried only as steps.
_LONGEST_PROMPT = 2050
_MOST_THRESHOLDS = 16
_THRESHOLD_READERS = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Add", "Sub", "Div", "Mod", "Min", "Max", "Clip", "Slice", "Trilu"}
)

Feed = Callable[[int, int], Array]
Expectation = Callable[[int, int], Sequence[int]]


class Unrecognised(Exception):
    """The decoder cannot use the engine's cache. The message is the reason that users see."""


class Table(NamedTuple):
    """A value for all positions, which lie along `axis`; with no axis, it never changes."""

    array: Array
    axis: int | None


class Lengths:
    """Evaluates values for a past of one length and new tokens of another."""

    def __init__(
        self,
        graph: Graph,
        extent: Value,
        counters: Mapping[Value, Feed],
        operators: Registry,
        context: int,
    ) -> None:
        self.extent = extent
        """An input that stands for both lengths by its shape."""
        self.feeds = {extent: _of_both_lengths, **counters}
        self.context = context
        """The most tokens of a sequence. It shrinks when a stored table turns out to be shorter."""
        self._thresholds = _thresholds_of(graph, context)
        self._operators, self._has_past = operators, (extent.shape or ())[0] != 0

    def holds(self, value: Value, expected: Expectation) -> bool:
        """Whether a value's elements are those expected."""
        samples = self._samples(partial(self._at, value))
        return all(np.array_equal(x.ravel(), expected(past, new)) for past, new, x in samples)

    def agree(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes are equal within the context."""
        symbols = [dims.as_symbol(size) for size in self.extent.shape or ()]
        for probe in self._size_probes():
            sizes = {symbol: n for symbol, n in zip(symbols, probe, strict=True) if symbol}
            if dims.evaluate(a, sizes) != dims.evaluate(b, sizes):
                return False
        return True

    def bear_out(self, assumptions: Assumptions) -> bool:
        """Whether what shape inference assumed of `extent` is true within the context."""
        return all(assumptions.hold([probe]) for probe in self._size_probes())

    def window(self, masks: Sequence[Value], *, causal: bool, window: int) -> int:
        """How many keys a token sees under an operator's masks and settings; 0 for all."""

        def visible(past: int, new: int) -> Array:
            seen = _band(past, new, window) if causal else np.ones((new, past + new), bool)
            for mask in masks:
                seen = seen & _allowed(self._at(mask, past, new), new, past + new)
            return seen

        self._limit_to(visible)
        count = int(visible(*self._ending_at(self.context))[-1].sum())
        found = 0 if count == self.context else count
        for past, new, seen in self._samples(visible):
            if not np.array_equal(seen, _band(past, new, found)):
                raise Unrecognised("its mask is not causal, with a sliding window or without")
        return found

    def table(self, value: Value) -> Table:
        """The value at every position."""
        function = partial(self._at, value)
        self._limit_to(function)
        misfit = f"{value.producer or value.name} depends on more than each token's position"
        one, two = (_attempt(function, 0, new) for new in (1, 2))
        if two.size > 2 * one.size:  # It would take the square of the context.
            raise Unrecognised(misfit)
        sizes = enumerate(zip(one.shape, two.shape, strict=False))
        axis = next((axis for axis, pair in sizes if pair == (1, 2)), None)
        table = Table(_attempt(function, 0, self.context), axis)
        for past, new, found in self._samples(function):
            expected = table.array
            if table.axis is not None and expected.shape[table.axis] == self.context:
                expected = expected.take(np.arange(past, past + new), table.axis)
            if found.shape != expected.shape or not np.allclose(found, expected, 0, 1e-6):
                raise Unrecognised(misfit)
        return table

    def _probes(self) -> list[tuple[int, int]]:
        """The lengths of a past and of new tokens at which values are checked."""
        prompts = [1, 2, 7, _LONG_PROMPT, *(n + 1 for n in self._thresholds if n < _LONGEST_PROMPT)]
        totals = [2**power + 1 for power in range(self.context.bit_length() + 1)]
        totals += [n + beyond for n in self._thresholds for beyond in (0, 1, 2)]
        probes = [(0, min(new, self.context)) for new in prompts]
        probes += [self._ending_at(min(total, self.context)) for total in totals]
        return list(dict.fromkeys(probes))

    def _size_probes(self) -> list[tuple[int, int]]:
        """Formulas of sizes are cheap to evaluate, so each probe is also tried as one prompt."""
        probes = self._probes()
        return probes + [(0, past + new) for past, new in probes]

    def _samples(self, function: Feed) -> Iterator[tuple[int, int, Array]]:
        for past, new in self._probes():
            yield past, new, _attempt(function, past, new)
            # Several tokens after a past stand in for a long prompt, if the export allows them.
            if past > 2:
                try:
                    yield past - 2, 3, function(past - 2, 3)
                except RULE_FAILURES:
                    continue

    def _ending_at(self, total: int) -> tuple[int, int]:
        return (total - 1, 1) if self._has_past else (0, total)

    def _limit_to(self, function: Feed) -> None:
        """Shorten the context to where a table of positions or a stored mask runs out."""

        def fails(total: int) -> bool:
            try:
                function(*self._ending_at(total))
            except RULE_FAILURES:
                return True
            return False

        if fails(self.context):
            reach = bisect_left(range(1, self.context + 1), True, key=fails)
            if reach < 2:
                raise Unrecognised("its masks or positions cannot be computed for one sequence")
            self.context = reach

    def _at(self, value: Value, past: int, new: int) -> Array:
        known = {source: feed(past, new) for source, feed in self.feeds.items()}
        return np.asarray(self._evaluate(value, known))

    def _evaluate(self, wanted: Value, known: dict[Value, Any]) -> Any:
        pending = [wanted]
        while pending:
            value = pending.pop()
            if value.constant is not None:
                known[value] = value.constant
            if value in known:
                continue
            node = value.producer
            if node is None or self._operators[node].random:
                raise Unrecognised(f"its masks or positions depend on {node or repr(value.name)}")
            if missing := [operand for operand in node.operands if operand not in known]:
                pending += [value, *missing]
            else:
                known.update(zip(node.outputs, self._run(node, known), strict=False))
        return known[wanted]

    def _run(self, node: Node, known: dict[Value, Any]) -> Sequence[Any]:
        operands = [None if value is None else known[value] for value in node.inputs]
        if node.op_type == "If":
            branch = node.subgraphs["then_branch" if np.all(operands[0]) else "else_branch"]
            inner = dict(zip(branch.captures, map(known.get, node.captures), strict=True))
            return [self._evaluate(value, inner) for value in branch.outputs]
        if node.subgraphs:
            raise Unrecognised(f"{node} computes its masks or positions in a loop")
        results = self._operators[node].bind(node)(*operands)
        several = results if isinstance(results, tuple) else (results,)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in several]


def _thresholds_of(graph: Graph, context: int) -> list[int]:
    """The whole numbers in the graph at which a function of lengths may change its form."""
    readers = (node for node in graph.all_nodes() if node.op_type in _THRESHOLD_READERS)
    constants = (value.constant for node in readers for value in node.operands)
    numbers = {
        abs(x.item()) for x in constants if x is not None and x.size == 1 and x.dtype.kind in "iuf"
    }
    whole = sorted(int(n) for n in numbers if 2 < n < context and n == int(n))
    return whole[-_MOST_THRESHOLDS:]


def _attempt(function: Feed, past: int, new: int) -> Array:
    try:
        return function(past, new)
    except RULE_FAILURES as error:
        raise Unrecognised(f"its masks or positions fail for {new} tokens: {error}") from None


def _of_both_lengths(past: int, new: int) -> Array:
    return np.broadcast_to(np.int64(0), (past, new))


def _band(past: int, new: int, window: int) -> Array:
    """Whether each new token sees each key under a causal mask."""
    seen = np.tri(new, past + new, past, bool)
    return seen & ~np.tri(new, past + new, past - window, bool) if window else seen


def _allowed(mask: Array, new: int, keys: int) -> Array:
    """A boolean or additive mask as [token, key]. It must treat all heads alike."""
    if mask.dtype != bool:
        if not ((mask == 0) | (mask <= _HIDDEN)).all():
            raise Unrecognised("its attention adds a bias to the scores, as ALiBi does")
        mask = mask == 0
    heads = np.broadcast_to(mask, (*mask.shape[:-2], new, keys)).reshape(-1, new, keys)
    if (heads[1:] != heads[0]).any():
        raise Unrecognised("its mask differs among heads")
    first: Array = heads[0]
    return first
