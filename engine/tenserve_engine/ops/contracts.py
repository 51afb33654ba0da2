"""What a node must look like, by the standard's schema and by its operator's own signature."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import numpy as np
from onnx.defs import OpSchema

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Graph, Node, ValueType
from tenserve_engine.ops.registry import Body, Operator
from tenserve_engine.ops.schemas import schema_of
from tenserve_engine.ops.tensor.operands import require_choice

_Parameter = inspect.Parameter
_Option = OpSchema.FormalParameterOption
_UNLIMITED = 2**31 - 1

# The standard's names for the types of attributes. A list of them is the name with an S.
_ATTRIBUTE_TYPES: dict[Any, str] = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    np.ndarray: "TENSOR",
    Graph: "GRAPH",
    **dict.fromkeys(typing.get_args(ValueType), "TYPE_PROTO"),
}


@dataclass(frozen=True)
class Contract:
    attributes: Mapping[str, frozenset[str] | None]
    """The types that each may have; None for any."""
    value_checks: Mapping[str, Callable[[str, Any], object]]
    """From annotations such as `Literal["sum", "mean"]` and `Positive`."""
    required_attributes: frozenset[str]
    required_inputs: Mapping[int, str]
    max_inputs: int
    max_outputs: int = _UNLIMITED
    variadic_from: int = _UNLIMITED
    schema: OpSchema | None = None

    def check(self, node: Node) -> None:
        """Raises OperatorError with the first fault."""
        for name, value in node.attributes.items():
            if name not in self.attributes:
                raise OperatorError(self._why_unknown(name, node.version))
            _check_type(name, value, self.attributes[name])
            if name in self.value_checks:
                self.value_checks[name](name, value)
        for name in sorted(self.required_attributes - node.attributes.keys()):
            raise OperatorError(f"the required attribute {name!r} is missing")
        for role, count, limit in (
            ("inputs", len(node.inputs), self.max_inputs),
            ("outputs", len(node.outputs), self.max_outputs),
        ):
            if count > limit:
                raise OperatorError(f"it has {count} {role}, but the most it can have is {limit}")
        for position, name in self.required_inputs.items():
            if position >= len(node.inputs) or node.inputs[position] is None:
                raise OperatorError(f"the required input {position} ({name}) is missing")
        if None in node.inputs[self.variadic_from :]:
            position = node.inputs.index(None, self.variadic_from)
            raise OperatorError(f"input {position} is in a list of inputs, so it needs a name")
        for name, subgraph in node.subgraphs.items():
            _check_subgraph(node, name, subgraph)

    def _why_unknown(self, name: str, version: int) -> str:
        if self.schema and name in self.schema.attributes:
            return f"the attribute {name!r} is not supported"
        if self.schema and any(formal.name == name for formal in self.schema.inputs):
            return f"in opset {version}, {name!r} is an input and cannot be an attribute"
        known = ", ".join(sorted(self.attributes)) or "none"
        return f"unknown attribute {name!r}; in opset {version} its attributes are: {known}"


@lru_cache(maxsize=4096)
def contract_of(operator: Operator, version: int) -> Contract:
    own, open_ended = _from_signature(operator)
    schema = schema_of(operator.domain, operator.name, version)
    if schema is None:
        return own
    formals = list(enumerate(schema.inputs))
    variadic_from = next((i for i, f in formals if f.option == _Option.Variadic), _UNLIMITED)
    return replace(
        own,
        attributes={
            name: frozenset([str(attribute.type).rpartition(".")[2].removeprefix("SPARSE_")])
            for name, attribute in schema.attributes.items()
            if open_ended or name in own.attributes
        },
        required_attributes=own.required_attributes
        | {name for name, attribute in schema.attributes.items() if attribute.required},
        required_inputs={
            position: formal.name
            for position, formal in formals
            if formal.option == _Option.Single
            or (formal.option == _Option.Variadic and formal.min_arity > 0)
        },
        max_inputs=min(own.max_inputs, schema.max_input),
        max_outputs=schema.max_output,
        variadic_from=variadic_from,
        schema=schema,
    )


def _from_signature(operator: Operator) -> tuple[Contract, bool]:
    """The contract, and whether the operator takes attributes that it does not name."""
    function = operator.function
    call = function.__call__ if isinstance(function, type) else function
    keywords = _parameters(function)
    positional = keywords if call is function else _parameters(call)[1:]
    inputs = [p for p in positional if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    attributes = [p for p in keywords if p.kind is p.KEYWORD_ONLY and p.name != "output_count"]
    contract = Contract(
        {p.name: _annotated_types(p.annotation) for p in attributes},
        {p.name: check for p in attributes if (check := _value_check(p.annotation))},
        frozenset(p.name for p in attributes if p.default is p.empty),
        {position: p.name for position, p in enumerate(inputs) if _is_required(p)},
        _UNLIMITED if any(p.kind is p.VAR_POSITIONAL for p in positional) else len(inputs),
        _most_outputs(_signature(call).return_annotation),
    )
    return contract, any(p.kind is p.VAR_KEYWORD for p in keywords)


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def _parameters(function: Any) -> list[_Parameter]:
    return list(_signature(function).parameters.values())


def _most_outputs(returned: Any) -> int:
    """The number of arrays that a function's return annotation promises, if it fixes one."""
    items = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
    return len(items) if all(item == Array for item in items) else _UNLIMITED


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_required(parameter: _Parameter) -> bool:
    may_be_skipped = types.NoneType in _alternatives(parameter.annotation)
    return parameter.default is parameter.empty and not may_be_skipped


def _value_check(annotation: Any) -> Callable[[str, Any], object] | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return partial(require_choice, choices=arguments)
    return arguments[1] if origin is Annotated else None


def _annotated_types(annotation: Any) -> frozenset[str] | None:
    if typing.get_origin(annotation) is Literal:
        annotation = type(typing.get_args(annotation)[0])
    elif typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    names = set()
    for alternative in set(_alternatives(annotation)) - {types.NoneType}:
        base, plural = typing.get_origin(alternative) or alternative, ""
        if base is tuple:
            base, plural = typing.get_args(alternative)[0], "S"
        name = _ATTRIBUTE_TYPES.get(Graph if base is Body else base)
        if name is None:
            return None
        names.add(name + plural)
    return frozenset(names)


def _check_type(name: str, value: Any, expected: frozenset[str] | None) -> None:
    items, plural = (value, "S") if isinstance(value, tuple) else ((value,), "")
    for kind in set(map(type, items)):
        if kind is bytes:
            raise OperatorError(f"the attribute {name!r} holds text that is not UTF-8")
        found = next((n for t, n in _ATTRIBUTE_TYPES.items() if issubclass(kind, t)), "UNDEFINED")
        if expected is not None and found + plural not in expected:
            raise _mistyped(name, expected, found + plural)
    if expected is not None and not items and not any(t.endswith("S") for t in expected):
        raise _mistyped(name, expected, "an empty list")


def _mistyped(name: str, expected: frozenset[str], found: str) -> OperatorError:
    wanted = " or ".join(sorted(expected))
    return OperatorError(f"the attribute {name!r} must be of type {wanted}, not {found}")


def _check_subgraph(node: Node, name: str, subgraph: Graph) -> None:
    inputs, outputs = len(node.inputs), len(node.outputs)
    match node.op_type:
        case "If":
            inputs = 0
        case "Loop":
            inputs = max(inputs, 2)
            if outputs < inputs - 2:
                raise OperatorError(f"it carries {inputs - 2} values but has {outputs} outputs")
            outputs += 1  # The condition.
        case "Scan" if node.version < 9:
            inputs -= 1  # The lengths of the sequences.
        case "FlexAttention":
            inputs = outputs = 1
    if (len(subgraph.inputs), len(subgraph.outputs)) != (inputs, outputs):
        raise OperatorError(
            f"its subgraph {name!r} must have {inputs} inputs and {outputs} outputs, "
            f"but has {len(subgraph.inputs)} and {len(subgraph.outputs)}"
        )
