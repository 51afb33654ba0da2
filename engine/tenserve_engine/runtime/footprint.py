"""Predicts a run's memory from its inputs' shapes, so that it can be refused before it starts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Dim, Node, TensorType, dims
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.runtime.steps import Block


class Needs(NamedTuple):
    """The bytes in those of a run's values whose sizes follow from the inputs' shapes."""

    peak: int
    """The most that are held at once. Views count as if they were copies."""
    peak_node: Node | None
    outputs: int


class Footprint:
    """A block's allocations and releases, in order, as formulas of its inputs' sizes."""

    def __init__(self, block: Block) -> None:
        self._axes = [
            (symbol, position, axis)
            for position, known in enumerate(block.input_types)
            if isinstance(known, TensorType)
            for axis, dim in enumerate(known.shape or ())
            if (symbol := dims.as_symbol(dim))
        ]
        # Most values share a size, so each distinct formula is evaluated once.
        self._formulas = list(dict.fromkeys([0, *block.sizes.values()]))
        numbers = {formula: number for number, formula in enumerate(self._formulas)}
        events: list[tuple[int, int, Node | None]] = [(0, 0, None)]
        for step in block.steps:
            for slots, sign in (step.targets, 1), (step.spent, -1):
                events += [(numbers[block.sizes.get(slot, 0)], sign, step.node) for slot in slots]
        formulas, signs, self._nodes = zip(*events, strict=True)
        self._events, self._signs = np.array(formulas), np.array(signs)
        self._outputs = [numbers[block.sizes.get(slot, 0)] for slot in block.outputs]

    def needs(self, shapes: Sequence[Ints]) -> Needs:
        given = {symbol: shapes[position][axis] for symbol, position, axis in self._axes}
        sizes = np.array([_evaluated(formula, given) for formula in self._formulas])
        held = np.cumsum(sizes[self._events] * self._signs)
        return Needs(int(held.max()), self._nodes[held.argmax()], int(sizes[self._outputs].sum()))


def _evaluated(size: Dim, given: dict[dims.Symbol, int]) -> float:
    try:
        return float(min(max(0, dims.evaluate(size, given)), 2**100))
    except (ArithmeticError, ValueError):
        return 0.0  # The node will refuse these shapes itself, and say why.
