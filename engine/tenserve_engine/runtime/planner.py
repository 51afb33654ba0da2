"""Turns a graph into steps over numbered slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.ops import Registry


@dataclass(frozen=True, slots=True)
class Step:
    function: Callable[..., Any]
    operands: tuple[Value | None, ...]
    node: Node
