"""The standard's type constraints on a node's inputs and outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from onnx import defs

from tenserve_engine.formats.rten.schema import OPSET
from tenserve_engine.ir import DType, Node, Value, dtypes


@dataclass(frozen=True)
class Parameter:
    variable: str
    """Parameters of one variable have one element type, whether in tensors or in sequences."""
    dtypes: frozenset[DType]
    containers: frozenset[str]
    """`tensor`, `seq` or both."""


def inputs_of(node: Node) -> Iterator[tuple[int, Value, Parameter]]:
    """Each input that is not skipped, with its position."""
    return _matched(node.inputs, _parameters(node.op_type)[0])


def outputs_of(node: Node) -> Iterator[tuple[int, Value, Parameter]]:
    return _matched(node.outputs, _parameters(node.op_type)[1])


def _matched(
    values: Sequence[Value | None], parameters: Sequence[Parameter]
) -> Iterator[tuple[int, Value, Parameter]]:
    for position, value in enumerate(values):
        if value is not None and parameters:
            yield position, value, parameters[min(position, len(parameters) - 1)]


@cache
def _parameters(op_type: str) -> tuple[list[Parameter], list[Parameter]]:
    schema = defs.get_schema(op_type, OPSET)
    return list(map(_parameter, schema.inputs)), list(map(_parameter, schema.outputs))


def _parameter(formal: defs.OpSchema.FormalParameter) -> Parameter:
    spellings = [spelling.rstrip(")").split("(") for spelling in formal.types]
    elements = (dtypes.from_standard_name(words[-1]) for words in spellings)
    containers = frozenset(words[0] for words in spellings) - {"optional"}
    return Parameter(
        "T" if containers == {"seq"} else formal.type_str,
        frozenset(dtype for dtype in elements if dtype is not None),
        containers,
    )
