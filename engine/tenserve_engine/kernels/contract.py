"""What the planner gets for a node that a kernel takes. Importing this does not load LLVM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tenserve_engine.ir import Value

VIEW = "view"
"""The name of a kernel that only makes a view of its input."""


class Kernel(NamedTuple):
    function: Callable[..., Any]
    """Takes the run's `Launcher` and then the operands."""
    operands: Sequence[Value | None]
    """The node's inputs, less the weights that the kernel has packed."""
    inspected: Sequence[Value | None] = ()
    """The values whose elements it reads in Python. Of the others it reads only the layout."""
    name: str = ""
    """Its name in node info and profiles; by default its family's and its offer's."""
    finish: Callable[[Any], Any] | None = None
    """Turns its one result into the node's outputs, in numpy, once its launches have run."""
