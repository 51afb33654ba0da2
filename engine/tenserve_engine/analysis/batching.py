"""Proves that a graph keeps the rows of a batch apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tenserve_engine.ir import Graph
from tenserve_engine.ops import Registry


@dataclass(frozen=True)
class Batching:
    """Whether requests may be joined into one run and split again without changing an answer."""

    safe: bool
    reason: str
    """One sentence; for a no, it names the node that stands in the way."""
    input_axes: Mapping[str, int | None] = field(default_factory=dict)
    """Where to join each input. None: requests may share a run only if theirs are equal."""
    output_axes: Mapping[str, int | None] = field(default_factory=dict)
    """Where to split each output. None: every request gets the whole of it."""


def prove_batching(graph: Graph, operators: Registry) -> Batching:
    return Batching(False, "no batch axis was proved")
