"""How a kernel offers itself for a node.

An operator's numpy function defines it. A kernel is a guarded alternative: it may decline a node
at load, and it validates every call, since compiled code checks nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import Code, Routine
from tenserve_engine.ir import Array, Node, Value
from tenserve_engine.ir.dtypes import FLOAT32, name_of
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.storage.cache import Cache


@dataclass(frozen=True)
class KernelSite:
    """A node that is offered to a kernel, with what the kernel needs to prepare for it."""

    node: Node
    attributes: dict[str, Any]
    """The node's attributes, with the operator's defaults filled in."""
    numpy_function: Callable[..., Any]
    cache: Cache
    address_of: Callable[[str], int]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def input(self, position: int) -> Value | None:
        return self.node.input(position)

    def constant(self, position: int) -> Array | None:
        value = self.input(position)
        return None if value is None else value.constant

    def is_fixed(self, *positions: int) -> bool:
        """Whether each of these inputs is a constant or is skipped."""
        return all(self.input(p) is None or self.constant(p) is not None for p in positions)

    def link(self, routine: Routine) -> Code:
        """The routine's machine code, which is compiled now if no cache has it."""
        return Code(routine, self.address_of(routine.name))

    @property
    def fallback(self) -> Callable[..., Array]:
        """`fallback(launcher, reason, *inputs)` hands one call to the numpy function."""
        return partial(_fall_back, self.numpy_function)


def _fall_back(function: Callable[..., Any], launcher: Launcher, reason: str, *inputs: Any) -> Any:
    launcher.sync()
    launcher.fallback_reason = reason
    return function(*inputs)


OfferFunction: TypeAlias = Callable[[KernelSite], Kernel | Decline]
_Function = TypeVar("_Function", bound=OfferFunction)


class Offer(NamedTuple):
    """A declared kernel."""

    function: OfferFunction
    float32: Sequence[int] | None

    def __call__(self, site: KernelSite) -> Kernel | Decline:
        positions = range(len(site.node.inputs)) if self.float32 is None else self.float32
        for value in map(site.input, positions):
            if value is not None and value.dtype is None:
                return Decline(f"the element type of {value.name!r} is not known at load")
            if value is not None and value.dtype is not None and value.dtype != FLOAT32:
                return Decline(f"{value.name!r} is {name_of(value.dtype)}, not float32")
        answer = self.function(site)
        if isinstance(answer, Kernel) and not answer.name:
            family = self.function.__module__.removeprefix(f"{__package__}.").partition(".")[0]
            return answer._replace(name=f"{family}.{self.function.__name__}")
        return answer


OFFERS: defaultdict[tuple[str, str], list[Offer]] = defaultdict(list)


def kernel(
    *op_types: str, domain: str = "", float32: Sequence[int] | None = None, first: bool = False
) -> Callable[[_Function], _Function]:
    """Declare a function that answers a site with a kernel, or with the reason that it cannot.

    It is asked only if the inputs at the positions in `float32`, by default all of them, are known
    to be float32. It must check the types of any others that it passes to compiled code. A kernel
    for a special case goes `first`, ahead of those that other modules declare.
    """

    def declare(function: _Function) -> _Function:
        for op_type in op_types:
            offers = OFFERS[domain, op_type]
            offers.insert(0 if first else len(offers), Offer(function, float32))
        return function

    return declare
