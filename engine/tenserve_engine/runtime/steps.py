"""A graph as the executor wants it: bound functions over the numbered slots of a frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenserve_engine.ir import Dim, Node, ValueType


@dataclass(slots=True, eq=False, kw_only=True)
class Step:
    """One call in a run: a numpy operator, a kernel, or a node with subgraphs."""

    function: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    """Picks the operands out of a frame."""
    sources: tuple[int, ...]
    """The slots that it reads."""
    target: int
    """The slot of the first output."""
    other_targets: tuple[int, ...]
    spent: tuple[int, ...] = ()
    """The slots that nothing reads after this step."""
    predict: Callable[[Sequence[Any]], int] | None
    """Gives the bytes that it will allocate, where only its operands can tell."""
    reads_data: bool
    """Python reads its operands' elements, so queued kernels must finish first."""
    node: Node
    """The node that errors and reports name. It has no inputs, so it keeps no weights alive."""
    kernel: str | None
    """The name of its compiled kernel, if it has one."""
    no_kernel_reason: str | None
    bodies: "tuple[Block, ...]" = ()
    """Its subgraphs."""

    @property
    def targets(self) -> tuple[int, ...]:
        return self.target, *self.other_targets


class Segment(NamedTuple):
    """Consecutive steps, which may be replayed from a tape if none of them reads data."""

    steps: tuple[Step, ...]
    replay: Callable[[list[Any], Any], bool] | None
    """Given a frame and its run, does the steps' work and returns True, or leaves it to them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Block:
    """The steps of one graph or subgraph."""

    frame: list[Any]
    """The frame that a run copies: the inputs' slots come first, and constants are filled in."""
    input_types: Sequence[ValueType | None]
    output_types: Sequence[ValueType | None]
    outputs: tuple[int, ...]
    prologue: tuple[Step, ...]
    """The steps that depend on the inputs' shapes alone, so that their results can be kept."""
    segments: tuple[Segment, ...]
    """All the other steps."""
    sizes: Mapping[int, Dim]
    """The bytes in each slot whose size follows from the shapes of the model's inputs."""
    shape_slots: frozenset[int]
    """The slots whose elements follow from shapes, such as the target of a Reshape."""

    @property
    def steps(self) -> list[Step]:
        """Its own steps, in the order in which they run."""
        return [*self.prologue, *(step for segment in self.segments for step in segment.steps)]

    def all_steps(self) -> Iterator[Step]:
        """Its steps and those of its subgraphs, at any depth."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()


def steps_needed_for(slots: Sequence[int], steps: Sequence[Step]) -> list[Step]:
    """Those of `steps` that the values in `slots` depend on, in order."""
    needed, kept = set(slots), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.targets):
            kept.append(step)
            needed.update(step.sources)
    return kept[::-1]
