"""Gives back the bool and int64 types that the format stores as int32.

Each operator produces the type that the standard gives it, and a Cast appears only where the next
one needs another. The graph then looks like its ONNX twin to every later stage.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tenserve_engine.formats.rten.reading.inference import infer_types
from tenserve_engine.formats.rten.reading.parameters import inputs_of, outputs_of
from tenserve_engine.formats.rten.schema import OPSET
from tenserve_engine.ir import Array, DType, Graph, Node, SequenceType, TensorType, Value, dtypes
from tenserve_engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64

_INTEGERS = frozenset({BOOL, INT32, INT64})
_MAX_COPIED_ELEMENTS = 64
"""A constant up to this size is copied into the type that is needed. Larger ones stay mapped."""
_TYPED_BY_ATTRIBUTE = frozenset(
    {"EyeLike", "Multinomial", "RandomNormalLike", "RandomUniformLike", "SequenceEmpty"}
)

_Forms = dict[Value, dict[DType, Value]]


def widen_integers(graph: Graph) -> None:
    """Type the graph in place. Its inputs and outputs stay int32."""
    infer_types(graph)
    widener = _Widener(graph, defaultdict(dict))
    widener.widen_nodes()
    results = list(graph.outputs)
    widener.finish([INT32] * len(results))
    for result, output in dict(zip(results, graph.outputs, strict=True)).items():
        if output is not result and output.constant is None:
            result.name, output.name = f"{result.name}:{result.dtype}", result.name


class _Widener:
    """Rebuilds the node list of one graph."""

    def __init__(self, graph: Graph, constants: _Forms) -> None:
        self._graph = graph
        self._constants = constants  # The forms in use of each small constant, in any graph.
        self._casts: _Forms = defaultdict(dict)

    def widen_nodes(self) -> None:
        nodes, self._graph.nodes = self._graph.nodes, []
        for node in nodes:
            if node.op_type == "If":
                self._widen_if(node)
            elif node.op_type == "Loop":
                self._widen_loop(node)
            elif node.op_type in ("Cast", "CastLike"):
                self._widen_cast(node)
            else:
                self._widen_operator(node)
            self._graph.nodes.append(node)

    def finish(self, output_dtypes: Sequence[DType]) -> None:
        graph = self._graph
        for position, dtype in enumerate(output_dtypes[: len(graph.outputs)]):
            graph.outputs[position] = self._as(graph.outputs[position], dtype)
        constants = []
        for constant in graph.constants:
            forms = sorted(self._constants[constant].values(), key=lambda f: f is not constant)
            for form in forms[1:]:
                form.name = f"{constant.name}:{form.dtype}"
            constants += forms or [constant]
        graph.constants = constants

    def _widen_operator(self, node: Node) -> None:
        operands = [operand for operand in inputs_of(node) if operand[1].dtype in _INTEGERS]
        chosen: dict[str, DType] = {}
        for position, value, parameter in operands:
            variable = parameter.variable
            if variable not in chosen:
                peers = [peer for _, peer, other in operands if other.variable == variable]
                chosen[variable] = _common(peers, _allowed(node, variable, parameter.dtypes))
            node.inputs[position] = self._as(value, chosen[variable])
        for _, value, parameter in outputs_of(node):
            if value.dtype == INT32:
                allowed = _allowed(node, parameter.variable, parameter.dtypes)
                _retype(value, chosen.get(parameter.variable, _widest(allowed)))
        _state_output_type(node)

    def _widen_cast(self, node: Node) -> None:
        source = node.inputs[0] if node.inputs else None
        if source is None or not node.outputs or (target := node.outputs[0].dtype) is None:
            return
        if source.dtype in _INTEGERS and target == INT32:
            # It may have been a cast to any of the three, so the next operator decides.
            target = _common([source], _INTEGERS)
            source = self._as(source, target)
        elif source.dtype == FLOAT32 and target != FLOAT32:
            source = self._saturated(source, target, node.outputs[0].name)
        elif source.dtype == INT32:
            source = self._as(source, INT32)
        _retype(node.outputs[0], target)
        node.op_type, node.inputs = "Cast", [source]
        node.attributes = {"to": dtypes.to_code(target)}

    def _saturated(self, x: Value, target: DType, name: str) -> Value:
        """The format defines what the standard leaves open: NaN becomes 0, the rest is clamped."""
        limits = np.iinfo(target)
        zero, low, high = (
            self._constant(np.array(bound, FLOAT32), f"{name}:{label}")
            for label, bound in (("zero", 0), ("low", limits.min), ("high", limits.max))
        )
        is_nan = self._add("IsNaN", [x], f"{name}:is_nan", BOOL)
        number = self._add("Where", [is_nan, zero, x], f"{name}:number", FLOAT32)
        clamped = self._add("Clip", [number, low, high], f"{name}:clamped", FLOAT32)
        if target != INT32:
            return clamped
        # As a float32, the largest int32 rounds up to a number that is not one.
        largest = self._constant(np.array(limits.max, INT64), f"{name}:largest")
        whole = self._add("Cast", [clamped], f"{name}:whole", INT64, to=dtypes.to_code(INT64))
        return self._add("Min", [whole, largest], f"{name}:saturated", INT64)

    def _widen_if(self, node: Node) -> None:
        self._convert_inputs(node, [BOOL])
        branches = [self._enter(node, subgraph) for subgraph in node.subgraphs.values()]
        results = zip(*(subgraph.outputs for subgraph in node.subgraphs.values()), strict=False)
        common = [_common(pair, _INTEGERS) for pair in results]
        for branch in branches:
            branch.finish(common)
        for value, dtype in zip(node.outputs, common, strict=False):
            _retype(value, dtype)

    def _widen_loop(self, node: Node) -> None:
        body: Graph = node.attributes["body"]
        # Never bool, since the body may make any number of it.
        carried = [_common([x] if x else [], (INT32, INT64)) for x in node.inputs[2:]]
        self._convert_inputs(node, [INT64, BOOL, *carried])
        for value, dtype in zip(body.inputs, [INT64, BOOL, *carried], strict=False):
            _retype(value, dtype)
        widener = self._enter(node, body)
        scanned = [_common([value], _INTEGERS) for value in body.outputs[1 + len(carried) :]]
        widener.finish([BOOL, *carried, *scanned])
        for value, dtype in zip(node.outputs, [*carried, *scanned], strict=False):
            _retype(value, dtype)

    def _enter(self, node: Node, subgraph: Graph) -> "_Widener":
        for inner, outer in zip(subgraph.captures, node.captures, strict=True):
            inner.type = outer.type
        widener = _Widener(subgraph, self._constants)
        widener.widen_nodes()
        return widener

    def _convert_inputs(self, node: Node, wanted: Sequence[DType]) -> None:
        for position, (value, dtype) in enumerate(zip(node.inputs, wanted, strict=False)):
            node.inputs[position] = value and self._as(value, dtype)

    def _as(self, value: Value, dtype: DType) -> Value:
        """An integer value in the given type; any other value as it is."""
        if value.dtype not in _INTEGERS:
            return value
        small = _small_constant(value)
        forms = (self._casts if small is None else self._constants)[value]
        if dtype not in forms:
            if value.dtype == dtype:
                forms[dtype] = value
            elif small is not None:
                forms[dtype] = Value.of(small.astype(dtype), value.name)
            else:
                name = f"{value.name}:{dtype}"
                forms[dtype] = self._add("Cast", [value], name, dtype, to=dtypes.to_code(dtype))
        return forms[dtype]

    def _add(
        self, op_type: str, inputs: list[Value], name: str, result: DType, **attributes: Any
    ) -> Value:
        """Append an elementwise node."""
        output = Value(name, TensorType(result, inputs[0].shape))
        self._graph.nodes.append(Node(op_type, list(inputs), [output], attributes, OPSET))
        return output

    def _constant(self, array: Array, name: str) -> Value:
        self._graph.constants.append(value := Value.of(array, name))
        return value


def _allowed(node: Node, variable: str, standard: frozenset[DType]) -> frozenset[DType]:
    """The integer types that give the variable the meaning that int32 has in the file."""
    if variable == "T" and "Sequence" in node.op_type:  # No Cast converts a sequence.
        return frozenset([INT32])
    if node.op_type == "Attention" and variable == "U":
        return frozenset([BOOL])
    allowed = standard & _INTEGERS
    sums = node.attributes.get("reduction", "none") != "none"
    return (allowed - {BOOL} if sums else allowed) or frozenset([INT32])


def _common(values: Sequence[Value], allowed: Collection[DType]) -> DType:
    """The type that needs the fewest casts. Small constants follow the other values."""
    constants = [array for array in map(_small_constant, values) if array is not None]
    present = {value.dtype for value in values if _small_constant(value) is None}
    if present == {BOOL} and BOOL in allowed and all(np.isin(c, (0, 1)).all() for c in constants):
        return BOOL
    return INT32 if present == {INT32} and INT32 in allowed else _widest(allowed)


def _widest(allowed: Collection[DType]) -> DType:
    return next(dtype for dtype in (INT64, INT32, BOOL) if dtype in allowed)


def _small_constant(value: Value) -> Array | None:
    array = value.constant
    return array if array is not None and array.size <= _MAX_COPIED_ELEMENTS else None


def _retype(value: Value, dtype: DType) -> None:
    if value.dtype in _INTEGERS:
        value.type = TensorType(dtype, value.shape)


def _state_output_type(node: Node) -> None:
    """Put the type that was chosen for the output in the attribute that sets it."""
    output = node.outputs[0].type if node.outputs else None
    element = output.element if isinstance(output, SequenceType) else output
    if not isinstance(element, TensorType) or element.dtype is None:
        return
    if node.op_type == "ConstantOfShape":
        fill = node.attributes["value"].astype(element.dtype)
        node.attributes["value"] = np.broadcast_to(fill, fill.shape)
    elif node.op_type in _TYPED_BY_ATTRIBUTE:
        node.attributes["dtype"] = dtypes.to_code(element.dtype)
