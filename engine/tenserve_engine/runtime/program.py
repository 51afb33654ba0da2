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
    reads_data: bool
    """Python reads elements, so kernels that are queued must finish first."""
    node: Node
    """For errors and reports. It has no inputs, so that it keeps no weights alive."""
    sources: tuple[int, ...]
    """The slots that it reads."""

    @property
    def targets(self) -> tuple[int, ...]:
        return self.target, *self.others


class Stretch(NamedTuple):
    steps: tuple[Step, ...]
    replay: Callable[[list[Any], Any], bool] | None
    """Given a frame and its run, does all that the steps would, if it can."""


@dataclass(frozen=True)
class Program:
    frame: list[Any]
    """The frame that a run starts from: inputs come first, and constants are filled in."""
    input_types: Sequence[ValueType | None]
    output_types: Sequence[ValueType | None]
    outputs: tuple[int, ...]
    prologue: tuple[Step, ...]
    """Steps that depend on the inputs' shapes alone, so that their results can be kept."""
    stretches: tuple[Stretch, ...]
    nodes: tuple[Node, ...]
    """Those of every step, in subgraphs too."""

    def frame_for(self, inputs: Sequence[Any]) -> list[Any]:
        frame = self.frame.copy()
        frame[: len(inputs)] = inputs
        return frame
