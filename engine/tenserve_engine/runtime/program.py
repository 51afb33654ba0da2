"""A graph as the executor wants it: bound functions over the numbered slots of a frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenserve_engine.ir import Node, ValueType


class Step(NamedTuple):
    function: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    """Picks the operands out of a frame."""
    target: int
    """The slot of the first output."""
    others: tuple[int, ...]
    spent: tuple[int, ...]
    """Slots that nothing reads after this step."""
    predict: Callable[[Sequence[Any]], int] | None
    """The bytes that it will ask for, where only its operands can tell."""
    is_numpy: bool
    """It reads elements at once, so kernels that are queued must finish first."""
    node: Node
    """For errors and reports. It has no inputs, so that it keeps no weights alive."""


@dataclass(frozen=True)
class Program:
    frame: list[Any]
    """The frame that a run starts from: inputs come first, and constants are filled in."""
    input_types: Sequence[ValueType | None]
    output_types: Sequence[ValueType | None]
    outputs: tuple[int, ...]
    prologue: tuple[Step, ...]
    """Steps that depend on the inputs' shapes alone, so that their results can be kept."""
    steps: tuple[Step, ...]
    nodes: tuple[Node, ...]
    """Those of every step, in subgraphs too."""
