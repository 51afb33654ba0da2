"""Operator declarations. One declaration holds all that the engine knows of an operator."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, Unpack

from tenserve_engine.ir import Array, Dim, DType, Node, ValueType
from tenserve_engine.ops.site import Site

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
FUSED = "tenserve"
"""The domain of operators that only fusion creates."""
NEWEST = 29
"""The newest opset of the default domain that has been reviewed."""

PartialShape: TypeAlias = tuple[Dim | None, ...]
ShapeRule: TypeAlias = Callable[[Site], PartialShape | list[PartialShape | None]]
DTypeRule: TypeAlias = Callable[[Site], DType | list[DType | None]]
TypesRule: TypeAlias = Callable[[Site], Sequence[ValueType | None]]
ValuesRule: TypeAlias = Callable[[Site], Array | Sequence[Array]]
RowsRule: TypeAlias = Callable[[Site, int, int], int | tuple[int | None, ...] | None]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Body(Protocol):
    """What an operator receives for a subgraph attribute, with outer values already bound."""

    input_types: Sequence[ValueType | None]
    output_types: Sequence[ValueType | None]

    def __call__(self, *inputs: Any) -> list[Any]: ...


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator's meaning over a range of opsets.

    `function` takes inputs by position and attributes by keyword, and returns one value or a
    tuple with at least as many as the node has outputs. It never writes to its inputs, which may
    be read-only, unaligned or of any strides. A keyword named `output_count` receives the number
    of outputs. An attribute annotated with `Literal`, or with `Annotated` and a check as
    `Positive` is, is checked at load. A class may stand in for the function: it is built from the
    attributes at load, where it may refuse them, and its instance is called with the inputs.
    """

    name: str
    function: Callable[..., Any]
    domain: str = ""
    since: int = 1
    until: int | None = None
    """The last opset with this meaning; None for the newest that has been reviewed."""
    shape: ShapeRule | None = None
    """Gives one shape for all outputs, or a list with one each. It is exact or says None."""
    dtype: DTypeRule | None = None
    """Needed only where the standard's type constraints do not settle the element types."""
    types: TypesRule | None = None
    """Replaces `shape` and `dtype` where outputs are not plain tensors or come from subgraphs."""
    values: ValuesRule | None = None
    """Gives the contents of small integer outputs when those of inputs are symbolic."""
    rows: RowsRule | None = None
    """Says which axes it keeps apart: see `ops.batch_rules`. With no rule it mixes them all."""
    check: Callable[[Node], object] | None = None
    """Refuses at load what the signature cannot, such as an input that is not supported."""
    random: bool = False
    """Equal inputs may give different outputs, so the node is never folded or shared."""
    view: bool = False
    """Every output is a view of the first input, whose elements it never reads or copies."""
    reads_only_shapes: bool = False
    """Its outputs follow from the shapes of its inputs."""
    counts: bool = False
    """It makes a vector of any length from scalars, which is data even if those are sizes."""
    looks_up: bool = False
    """Its constants are tables, of which a run reads a few rows."""
    slides: bool = False
    """It applies its weights at every position of a signal or an image."""
    forwards: bool = False
    """It returns the results of a subgraph without reading them."""

    @cached_property
    def attribute_parameters(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = self.attribute_parameters.items()
        return {name: p.default for name, p in parameters if p.default is not p.empty}

    def bind(self, node: Node, bodies: Mapping[str, Body] | None = None) -> Callable[..., Any]:
        """The function of the node's inputs alone."""
        keywords = {**node.attributes, **(bodies or {})}
        if "output_count" in self.attribute_parameters:
            keywords["output_count"] = len(node.outputs)
        if isinstance(self.function, type):
            instance: Callable[..., Any] = self.function(**keywords)
            return instance
        return partial(self.function, **keywords) if keywords else self.function


class Declaration(TypedDict, total=False):
    domain: str
    since: int
    until: int
    shape: ShapeRule
    dtype: DTypeRule
    types: TypesRule
    values: ValuesRule
    rows: RowsRule
    check: Callable[[Node], object]
    random: bool
    view: bool
    reads_only_shapes: bool
    counts: bool
    looks_up: bool
    slides: bool
    forwards: bool


class Registry:
    """Operators by domain, name and opset."""

    def __init__(self) -> None:
        self._operators: defaultdict[tuple[str, str], list[Operator]] = defaultdict(list)
        self.replaces_built_ins = False

    def __iter__(self) -> Iterator[Operator]:
        return (operator for versions in self._operators.values() for operator in versions)

    def __getitem__(self, node: Node) -> Operator:
        operator = self.find(node.domain, node.op_type, node.version)
        if operator is None:
            raise KeyError(node)
        return operator

    def is_custom(self, node: Node) -> bool:
        return self[node] is not BUILT_IN.find(node.domain, node.op_type, node.version)

    def find(self, domain: str, name: str, version: int) -> Operator | None:
        for operator in self._operators.get((domain, name), ()):
            if operator.since <= version <= (operator.until or version):
                return operator
        return None

    def add(self, operator: Operator) -> None:
        versions = self._operators[operator.domain, operator.name]
        for other in versions:
            first = max(operator.since, other.since)
            if first <= min(operator.until or first, other.until or first):
                raise ValueError(f"{operator.name} is declared twice for opset {first}")
        versions.append(operator)

    def overridden_by(self, operators: Sequence[Operator]) -> "Registry":
        """A new registry in which these operators replace every one of the same name."""
        registry = Registry()
        registry.replaces_built_ins = any((o.domain, o.name) in self._operators for o in operators)
        registry._operators.update(self._operators)
        registry._operators.update({(o.domain, o.name): [o] for o in operators})
        return registry


BUILT_IN = Registry()


def op(name: str, **declaration: Unpack[Declaration]) -> Callable[[_Function], _Function]:
    """Declare the decorated function or class as an operator; `Operator` explains each keyword."""

    def declare(function: _Function) -> _Function:
        BUILT_IN.add(Operator(name, function, **declaration))
        return function

    return declare


def alias(
    function: Callable[..., Any], name: str, *, domain: str = "", until: int | None = None
) -> None:
    """Declare a function that is already an operator under another name, with the same rules.

    The result has the type of the first input.
    """
    original = next(operator for operator in BUILT_IN if operator.function is function)
    dtype = original.dtype or (lambda site: site.dtype(0))
    BUILT_IN.add(replace(original, name=name, domain=domain, since=1, until=until, dtype=dtype))
