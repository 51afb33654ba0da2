"""How a fusion rule or a kernel turns a node down."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Decline:
    """The answer of a rule or a kernel that does not cover a node. It is false, like None.

    Users read the reason in node info and profiles, so it names the fact that is in the way:
    "the weight is not a constant", "the input is float64, not float32".
    """

    reason: str

    def __bool__(self) -> Literal[False]:
        return False
