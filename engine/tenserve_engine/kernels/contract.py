"""What the planner gets for a node. Importing this does not load LLVM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tenserve_engine.ir import Value


class Kernel(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence[Value | None]
    """What it is called with: the node's inputs, less the weights that it has packed."""
    inspected: Sequence[Value | None] = ()
    """The values whose elements it reads in Python. Of the others it reads only the layout."""
