"""Which of the file's four element types each value has, and which values are sequences.

Old files declare no types and no file declares sequences, so both follow from how values are used.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.rten.reading.parameters import inputs_of, outputs_of
from tenserve_engine.formats.rten.schema import ELEMENT_TYPES
from tenserve_engine.ir import DType, Graph, Node, SequenceType, TensorType, Value, dtypes
from tenserve_engine.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8

_TENSOR, _SEQUENCE = "tensor", "seq"
_LIKELIEST_FIRST = (FLOAT32, INT32, UINT8, INT8)
# These take any number, but an input that goes straight to one is nearly always a mask or ids.
_SUGGEST_INTEGERS = frozenset({"Cast", "CastLike", "OneHot"})


def infer_types(graph: Graph) -> None:
    """Give every value its type. Declared shapes are kept."""
    _Inference().settle(graph)


class _Choices:
    """What each value may still be. Values that must be alike share one set."""

    def __init__(self, everything: Iterable[Hashable]) -> None:
        self._everything = frozenset(everything)
        self._leaders: dict[Value, Value] = {}
        self._choices: dict[Value, frozenset[Hashable]] = {}

    def only(self, value: Value) -> Any:
        """The one choice that is left, or None."""
        choices = self._of(self._leader(value))
        return next(iter(choices)) if len(choices) == 1 else None

    def prefer(self, value: Value, choices: Iterable[Hashable]) -> None:
        """Keep only these, unless none of them is possible."""
        leader = self._leader(value)
        self._choices[leader] = self._of(leader).intersection(choices) or self._of(leader)

    def join(self, first: Value, second: Value) -> bool:
        """Make the two alike, or say that they cannot be."""
        first, second = self._leader(first), self._leader(second)
        common = self._of(first) & self._of(second)
        if common and first is not second:
            self._leaders[second] = first
            self._choices[first] = common
        return bool(common)

    def _of(self, leader: Value) -> frozenset[Hashable]:
        return self._choices.get(leader, self._everything)

    def _leader(self, value: Value) -> Value:
        while (parent := self._leaders.get(value)) is not None:
            self._leaders[value] = self._leaders.get(parent, parent)
            value = self._leaders[value]
        return value


class _Inference:
    def __init__(self) -> None:
        self._dtypes = _Choices(ELEMENT_TYPES)
        self._containers = _Choices((_TENSOR, _SEQUENCE))
        self._variables: list[Value] = []

    def settle(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._believe(value)
        self._visit(graph)
        for value in self._variables:
            self._believe(value)
        for node in graph.all_nodes():
            if node.op_type == "SequenceEmpty" and node.outputs:
                self._dtypes.prefer(node.outputs[0], [FLOAT32])
            if node.op_type in _SUGGEST_INTEGERS and node.inputs and node.inputs[0]:
                self._guess(node.inputs[0], [INT32])
        for value in graph.inputs:
            self._guess(value, _LIKELIEST_FIRST)
        for value in self._variables:
            container, dtype = self._containers.only(value), self._dtypes.only(value)
            if container == _SEQUENCE:
                value.type = SequenceType(TensorType(dtype))
            elif container == _TENSOR:
                value.type = TensorType(dtype, value.shape)

    def _believe(self, value: Value) -> None:
        """Take the declared type, as far as it fits what is known."""
        if value.type is not None:
            self._containers.prefer(value, [_TENSOR])
        if value.dtype is not None:
            self._dtypes.prefer(value, [_stored(value.dtype)])

    def _guess(self, value: Value, candidates: Iterable[DType]) -> None:
        if self._containers.only(value) == _TENSOR:
            for dtype in candidates:
                self._dtypes.prefer(value, [dtype])

    def _visit(self, graph: Graph) -> None:
        self._variables += graph.inputs + graph.captures
        for value in graph.constants:
            self._believe(value)
        for node in graph.nodes:
            self._variables += node.outputs
            if node.subgraphs:
                self._visit_control_flow(node)
            else:
                self._visit_operator(node)

    def _visit_operator(self, node: Node) -> None:
        stated = self._stated_dtype(node)
        if stated is not None and node.outputs:
            self._dtypes.prefer(node.outputs[0], [stated])
        firsts: dict[str, Value] = {}
        for _, value, parameter in (*inputs_of(node), *outputs_of(node)):
            self._join_dtypes(node, firsts.setdefault(parameter.variable, value), value)
            self._dtypes.prefer(value, _stored_among(parameter.dtypes))
            self._containers.prefer(value, parameter.containers)
        if node.op_type == "Identity" or (node.op_type == "EyeLike" and stated is None):
            self._join(node, node.inputs, node.outputs)

    @staticmethod
    def _stated_dtype(node: Node) -> DType | None:
        """The type of the first output, where an attribute or a default gives it."""
        for name in ("to", "dtype", "output_dtype"):
            if name in node.attributes:
                return dtypes.from_code(node.attributes[name])
        if node.op_type == "ConstantOfShape":
            dtype: DType = node.attributes["value"].dtype
            return dtype
        return UINT8 if node.op_type == "QuantizeLinear" and len(node.inputs) < 3 else None

    def _visit_control_flow(self, node: Node) -> None:
        counters = node.inputs[:2]
        for subgraph in node.subgraphs.values():
            self._join(node, node.captures, subgraph.captures)
            self._join(node, node.inputs[2:], subgraph.inputs[2:])
            self._prefer_integers(subgraph.inputs[:2])
            self._visit(subgraph)
            results = subgraph.outputs
            if node.op_type == "Loop":
                counters, results = counters + results[:1], results[1:]
                self._join(node, subgraph.inputs[2:], results)
            self._join(node, results, node.outputs)
        self._prefer_integers(counters)

    def _prefer_integers(self, values: Iterable[Value | None]) -> None:
        for value in filter(None, values):
            self._dtypes.prefer(value, [INT32])
            self._containers.prefer(value, [_TENSOR])

    def _join(self, node: Node, firsts: Sequence[Value | None], seconds: Sequence[Value]) -> None:
        for first, second in zip(firsts, seconds, strict=False):
            if first is not None:
                self._join_dtypes(node, first, second)
                if not self._containers.join(first, second):
                    raise LoadError(f"{node} mixes a tensor and a sequence in {second.name!r}")

    def _join_dtypes(self, node: Node, first: Value, second: Value) -> None:
        if not self._dtypes.join(first, second):
            one, other = (self._dtypes.only(value) or "not" for value in (first, second))
            raise LoadError(
                f"{node} needs one element type for {first.name!r} and {second.name!r}, "
                f"but the first is {one} and the second is {other}"
            )


def _stored(dtype: DType) -> DType:
    return INT32 if dtype in (BOOL, INT64) else dtype


@cache
def _stored_among(allowed: frozenset[DType]) -> frozenset[DType]:
    return frozenset(map(_stored, allowed))
