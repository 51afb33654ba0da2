"""Graph, node and attribute messages, as drafts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx import AttributeProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto, defs

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import GraphDraft, Key, NodeDraft
from tenserve_engine.formats.onnx.constants import add_weight
from tenserve_engine.formats.onnx.opsets import UNDECLARED
from tenserve_engine.formats.onnx.tensors import TensorDecoder
from tenserve_engine.formats.onnx.text import text
from tenserve_engine.formats.onnx.types import TypeDecoder
from tenserve_engine.ir import Array, ValueType
from tenserve_engine.ops.registry import ML, NEWEST
from tenserve_engine.ops.schemas import schema_of

_Message = TypeVar("_Message")
_Decoded = TypeVar("_Decoded")

_MAX_OPSET = 2**31 - 1
_VALUE_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
_VALUE_FIELD_NAMES = frozenset(_VALUE_FIELDS.values())


@dataclass(frozen=True, slots=True)
class Reference:
    """In a function's body, stands for the attribute of this name in each call."""

    name: str


def domain_of(field: str) -> str:
    return "" if field == "ai.onnx" else text(field)


def with_overload(name: str, overload: str) -> str:
    return f"{text(name)}:{text(overload)}" if overload else text(name)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Some converters import a domain twice. The last one counts, as in ONNX Runtime."""
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 <= version <= _MAX_OPSET:
            raise LoadError(f"{version} is not an opset version of {domain or 'ai.onnx'!r}")
    return opsets


@dataclass(frozen=True)
class GraphDecoder:
    tensors: TensorDecoder
    types: TypeDecoder
    opsets: Mapping[str, int]

    def graph(self, graph: GraphProto) -> GraphDraft:
        weights: dict[Key, Array] = {}
        for name, array in (
            *(_weight(t.name, self.tensors.dense, t) for t in graph.initializer),
            *(_weight(t.values.name, self.tensors.sparse, t) for t in graph.sparse_initializer),
        ):
            add_weight(weights, name, array)
        return GraphDraft(
            [name for name in _names(graph.input, "input") if name not in weights],
            _names(graph.output, "output"),
            [self.node(node) for node in graph.node],
            list(weights.items()),
            self.declared_types([*graph.value_info, *graph.output, *graph.input]),
            text(graph.name),
        )

    def declared_types(self, values: Iterable[ValueInfoProto]) -> dict[Key, ValueType | None]:
        types: dict[Key, ValueType | None] = {}
        for value in values:
            name = text(value.name)
            declared = _within(f"the type of {name!r}", self.types.decode, value.type)
            types[name] = declared or types.get(name)
        return types

    def node(self, node: NodeProto) -> NodeDraft:
        draft = NodeDraft(
            with_overload(node.op_type, node.overload),
            [text(name) or None for name in node.input],
            [text(name) or None for name in node.output],
            domain=domain_of(node.domain),
            name=text(node.name),
        )
        if not draft.op_type:
            raise LoadError(f"{draft} names no operator")
        unknown = UNDECLARED if draft.domain in ("", ML) else 1
        draft.version = self.opsets.get(draft.domain, unknown)
        if node.attribute:
            draft.attributes = _within(draft, self.attributes, node.attribute)
        if draft.outputs and draft.outputs[-1] is None and _counts_outputs(draft):
            draft.outputs[-1] = _Unused()
        return draft

    def attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, Any]:
        decoded = {}
        for attribute in attributes:
            name = text(attribute.name)
            if name.startswith("__"):  # The standard leaves such names to tools' own notes.
                continue
            if name in decoded:
                raise LoadError(f"the attribute {name!r} is repeated")
            decoded[name] = _within(f"attribute {name!r}", self._attribute, attribute)
        return decoded

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(text(attribute.ref_attr_name))
        filled = [f.name for f, _ in attribute.ListFields() if f.name in _VALUE_FIELD_NAMES]
        # The oldest files leave the type out.
        field = _VALUE_FIELDS.get(attribute.type) or next(iter(filled), None)
        if field is None:
            raise LoadError("it has neither a type nor a value")
        # Some writers fill in every scalar field, with zeros in those that do not count.
        for other in filled:
            if other != field and getattr(attribute, other):
                raise LoadError(f"its value should be in the field {field!r}, not {other!r}")
        value = getattr(attribute, field)
        match field:
            case "f" | "i":
                return value
            case "floats" | "ints":
                return tuple(value)
            case "s":
                return _string(value)
            case "strings":
                return tuple(map(_string, value))
            case "t":
                return self.tensors.dense(value)
            case "tensors":
                return tuple(map(self.tensors.dense, value))
            case "sparse_tensor":
                return self.tensors.sparse(value)
            case "sparse_tensors":
                return tuple(map(self.tensors.sparse, value))
            case "tp":
                return self.types.decode(value)
            case "type_protos":
                return tuple(map(self.types.decode, value))
            case "g":
                return self.graph(value)
        raise LoadError("lists of graphs are not supported")


class _Unused:
    """The key of an output that the file leaves nameless."""

    def __str__(self) -> str:
        return "(unused)"


def _counts_outputs(node: NodeDraft) -> bool:
    """Whether the number of outputs is part of the node's meaning, as it is for Split."""
    schema = schema_of(node.domain, node.op_type, min(node.version, NEWEST))
    variadic = defs.OpSchema.FormalParameterOption.Variadic
    return schema is not None and any(output.option == variadic for output in schema.outputs)


def _within(place: object, decode: Callable[[_Message], _Decoded], message: _Message) -> _Decoded:
    try:
        return decode(message)
    except LoadError as error:
        raise LoadError(f"{place}: {error}") from error.__cause__


def _weight(name: str, decode: Callable[[_Message], Array], tensor: _Message) -> tuple[Key, Array]:
    if not name:
        raise LoadError("a weight has no name")
    return text(name), _within(f"weight {text(name)!r}", decode, tensor)


def _names(values: Iterable[ValueInfoProto], role: str) -> list[Key]:
    names: list[Key] = [text(value.name) for value in values]
    if "" in names:
        raise LoadError(f"{role} {names.index('')} of the graph has no name")
    return names


def _string(encoded: bytes) -> str | bytes:
    """Custom operators keep binary data in strings. Validation refuses it for the others."""
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded
