"""A model as a reader hands it over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tenserve_engine.ir.graph import Graph, Value
from tenserve_engine.ir.types import ValueType


@dataclass(frozen=True, kw_only=True)
class Source:
    """The file's graph, with its declared types, and what the file says about itself.

    A declared dimension that is not a number is a `dims.symbol`, one for each distinct name and
    a new one for each unnamed dimension. Names are labels: nothing relies on them being true.
    """

    graph: Graph
    format: str
    """`onnx` or `rten`."""
    sha256: Callable[[], str]
    """Hashes the model's own file, without external data. It reads the whole file."""
    opsets: Mapping[str, int] = field(default_factory=dict)
    producer: str = ""
    description: str = ""
    properties: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[Value, ValueType | None] = field(default_factory=dict)
    """The constants that the file also lists as inputs, and the types that it declares for them."""
    narrows_integers: bool = False
    """The format stores int64 and bool as int32, so int32 inputs take those too if they fit."""
