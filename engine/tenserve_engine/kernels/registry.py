"""How a kernel offers itself for a node.

An operator's numpy function defines it. A kernel is a guarded alternative: it may decline a node
at load, and it validates every call, since compiled code checks nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tenserve_engine.device import linker
from tenserve_engine.device.workspace import settled
from tenserve_engine.ir import Array, Node, Value
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.storage.cache import Cache


@dataclass(frozen=True)
class Request:
    node: Node
    attributes: dict[str, Any]
    """With the operator's defaults filled in."""
    numpy_function: Callable[..., Any]
    cache: Cache

    @property
    def reference(self) -> Callable[..., Array]:
        """For calls that the kernel does not cover."""
        return settled(self.numpy_function)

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

    def code(self, name: str) -> int:
        return linker.address_of(name, self.cache)


Offer: TypeAlias = Callable[[Request], Kernel | None]
_Offer = TypeVar("_Offer", bound=Offer)

OFFERS: defaultdict[tuple[str, str], list[Offer]] = defaultdict(list)


def kernel(*names: str, domain: str = "") -> Callable[[_Offer], _Offer]:
    """Declare a function that answers a request with a kernel, or with None to decline it."""

    def declare(offer: _Offer) -> _Offer:
        for name in names:
            OFFERS[domain, name].append(offer)
        return offer

    return declare
