"""A graph as the executor wants it: bound functions over the numbered slots of a frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Dim, Node, ValueType


@dataclass(slots=True, eq=False, kw_only=True)
class Step:
    """One call in a run: a numpy operator, a kernel, or a node with subgraphs."""

    function: Callable[..., Any]
    """A kernel takes the run's launcher before the operands, and control flow takes the run."""
    fetch: Callable[[list[Any]], Sequence[Any]]
    """Picks the operands out of a frame."""
    sources: tuple[int, ...]
    """The slots that it reads."""
    targets: tuple[int, ...]
    """The slots of its outputs."""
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
    finishes_kernel: bool = False
    """It is the numpy end of the step before it, and reports count it as part of that one."""


class Replay(Protocol):
    """Does the work of a segment from a tape."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    spent: Sequence[int]
    """The slots of the inputs that nothing reads afterwards."""

    def play(self, run: Any, inputs: list[Any]) -> list[Any] | None:
        """The outputs, or None if these inputs have no tape and the steps must run."""


class Segment(NamedTuple):
    """Consecutive steps, which may be replayed if none of them reads data."""

    steps: tuple[Step, ...]
    replay: Replay | None


@dataclass(slots=True, eq=False, kw_only=True)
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
    has_guards: bool = False
    """A step here or in a subgraph must `predict` its size under a memory limit."""
    runs: int = field(default=0, init=False)
    unrolled: Callable[[Any, list[Any]], Sequence[Any]] | None = field(default=None, init=False)
    """The segments as one function of a run and a frame, once a short block has run again."""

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


def as_outputs(result: Any, count: int) -> list[Any]:
    """What a step's function returned, as `count` values in which numpy's scalars are arrays."""
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < count:
        raise OperatorError(f"the node has {count} outputs, but it gave {len(results)}")
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results[:count]]


def steps_needed_for(slots: Sequence[int], steps: Sequence[Step]) -> list[Step]:
    """Those of `steps` that the values in `slots` depend on, in order."""
    needed, kept = set(slots), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.targets):
            kept.append(step)
            needed.update(step.sources)
    return kept[::-1]
