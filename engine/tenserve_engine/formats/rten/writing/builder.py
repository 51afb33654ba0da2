"""What a rewrite uses to put other nodes in the place of one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tenserve_engine.analysis.shapes import infer_node
from tenserve_engine.formats.rten.schema import OPSET
from tenserve_engine.ir import DType, Node, Shape, Value
from tenserve_engine.ir.dtypes import FLOAT32, INT64
from tenserve_engine.ops.registry import BUILT_IN


class Refusal(Exception):
    """Why the format cannot say what a node means."""


class Builder:
    """Collects the nodes that come before `node`, or that replace it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._label = f"{node.name or node.outputs[0].name}:rten-"
        self.nodes: list[Node] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node with one output. Inputs that are not values become constants."""
        operands = [x if isinstance(x, Value | None) else self.constant(x) for x in inputs]
        return self.add(Node(op_type, operands, [Value()], attributes, OPSET))[0]

    def add(self, node: Node) -> list[Value]:
        """Add a node, unless its results are small and known: then they are constants."""
        if BUILT_IN.find(node.domain, node.op_type, node.version) is None:
            raise Refusal(f"it needs {node.op_type}")
        node.name = self._label + node.op_type.lower()
        node.origins = self._node.origins
        for value in node.outputs:
            value.name = node.name
        with np.errstate(all="ignore"):
            infer_node(node, BUILT_IN)
        known = [value.elements for value in node.outputs]
        if all(array is not None and array.dtype != object for array in known):
            return [self.constant(array) for array in known]
        self.nodes.append(node)
        return node.outputs

    def constant(self, contents: Any, label: str = "constant") -> Value:
        """Python's floats become float32 and its integers int64."""
        array = np.asarray(contents)
        if not isinstance(contents, np.ndarray | np.generic):
            array = array.astype(FLOAT32 if array.size and array.dtype.kind == "f" else INT64)
        return Value.of(array, self._label + label)

    def promote(self, attribute: str, position: int) -> None:
        """Turn one of the node's attributes, if it has it, into a constant input."""
        if attribute in self._node.attributes:
            inputs = self._node.inputs
            inputs += [None] * (position + 1 - len(inputs))
            inputs[position] = self.constant(self._node.attributes.pop(attribute), attribute)

    def replace_with(self, results: Sequence[Value]) -> None:
        """Make the new nodes produce the node's own outputs."""
        for output, result in zip(self._node.outputs, results, strict=False):
            producer = result.producer
            last = self.nodes[-1] if self.nodes else None
            if len(results) == 1 and producer and producer is last and len(producer.outputs) == 1:
                producer.outputs, output.producer = [output], producer
                producer.name = self._node.name
            elif output.name:
                copy = Node("Identity", [result], [output], version=OPSET)
                copy.name, copy.origins = self._label + "identity", self._node.origins
                self.nodes.append(copy)


Rewrite: TypeAlias = Callable[[Builder, Node], Value | Sequence[Value] | None]
"""Gives the values that replace the node's outputs, or None to keep the node, perhaps changed."""

REWRITES: dict[tuple[str, str], Rewrite] = {}


def rewrites(*op_types: str, domain: str = "") -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op_type in op_types:
            REWRITES[domain, op_type] = rewrite
        return rewrite

    return register


def operand(node: Node, position: int) -> Value:
    value = node.input(position)
    if value is None:
        raise Refusal(f"input {position} is missing")
    return value


def dtype_of(value: Value) -> DType:
    if value.dtype is None:
        raise Refusal(f"the type of {value.name!r} must be known to rewrite it")
    return value.dtype


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise Refusal(f"the rank of {value.name!r} must be known to rewrite it")
    return value.shape


def fixed_sizes(value: Value, start: int, purpose: str) -> list[int]:
    """The sizes of the axes from `start` on."""
    shape = shape_of(value)[start:]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        raise Refusal(f"{purpose} can be stored only when {value.name!r} has a fixed size")
    return sizes
