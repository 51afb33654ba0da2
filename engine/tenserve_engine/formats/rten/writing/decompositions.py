"""Operators that the format lacks, in terms of those that it has."""

from typing import Any

import numpy as np
from onnx import TypeProto, helper, numpy_helper

from tenserve_engine.formats import read_model
from tenserve_engine.formats.rten.writing.attributes import defaults_of
from tenserve_engine.formats.rten.writing.builder import (
    Builder,
    Refusal,
    dtype_of,
    operand,
    rewrites,
    shape_of,
)
from tenserve_engine.ir import Graph, Node, Value, dtypes
from tenserve_engine.ops.registry import MICROSOFT
from tenserve_engine.ops.schemas import schema_of

_BODY_DOMAIN = "body"


def expand_standard_body(build: Builder, node: Node) -> list[Value]:
    """The standard defines many operators as functions of simpler ones."""
    body = _standard_body(node)
    values = dict(zip(body.inputs, filter(None, node.inputs), strict=True))
    for step in body.nodes:
        if step.subgraphs:
            raise Refusal("its definition needs control flow")
        results = step.outputs
        inputs = [value and values.get(value, value) for value in step.inputs]
        outputs = [Value() for _ in results]
        made = build.add(Node(step.op_type, inputs, outputs, step.attributes, step.version))
        values.update(zip(results, made, strict=True))
    wanted = iter(body.outputs)
    return [values.get(v := next(wanted), v) if output.name else output for output in node.outputs]


def _standard_body(node: Node) -> Graph:
    """The function's graph for this node, by way of a model that does nothing but call it."""
    schema: Any = schema_of(node.domain, node.op_type, node.version)
    if schema is None or node.subgraphs:
        raise Refusal("it has no definition")
    inputs = [f"x{at}" if value else "" for at, value in enumerate(node.inputs)]
    outputs = [f"y{at}" if value.name else "" for at, value in enumerate(node.outputs)]
    call = helper.make_node(node.op_type, inputs, outputs, domain=_BODY_DOMAIN)
    for name, item in (defaults_of(node.op_type, node.version) | node.attributes).items():
        encoded = numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
        call.attribute.append(
            helper.make_attribute(name, encoded, None, schema.attributes[name].type)
        )
    if schema.has_function:
        opset = _nearest(schema.function_opset_versions, node.version)
        serialized = schema.get_function_with_opset_version(opset)
    elif schema.has_context_dependent_function:
        opset = _nearest(schema.context_dependent_function_opset_versions, node.version)
        types = [_type_message(value).SerializeToString() for value in node.inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(
            opset, call.SerializeToString(), types
        )
    else:
        raise Refusal("it has no definition")
    if not serialized:
        raise Refusal("it has no definition")
    given, wanted = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_BODY_DOMAIN, 1)]
    model = helper.make_model(
        helper.make_graph([call], "call", given, wanted), opset_imports=opsets
    )
    function = model.functions.add()
    function.ParseFromString(serialized)
    function.domain = _BODY_DOMAIN
    return read_model(model.SerializeToString()).graph


def _nearest(opsets: list[int], wanted: int) -> int:
    return min(opsets, key=lambda opset: abs(opset - wanted))


def _type_message(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
    shape = None if value.shape is None else sizes
    return helper.make_tensor_type_proto(dtypes.to_code(dtype_of(value)), shape)


@rewrites("Compress")
def _compress(build: Builder, node: Node) -> Value:
    x, axis = operand(node, 0), node.attributes.get("axis")
    chosen = build("Squeeze", build("NonZero", node.inputs[1]), [0])
    return build("Gather", build("Reshape", x, [-1]) if axis is None else x, chosen, axis=axis or 0)


@rewrites("Expm1")
def _expm1(build: Builder, node: Node) -> Value:
    """Near 0, where exp(x) - 1 cancels, it is 2t / (1 - t) with t = tanh(x / 2)."""
    x = operand(node, 0)
    t = build("Tanh", build("Mul", x, 0.5))
    near = build("Div", build("Add", t, t), build("Sub", 1.0, t))
    return build(
        "Where", build("Less", build("Abs", x), 0.5), near, build("Sub", build("Exp", x), 1.0)
    )


@rewrites("Log1p")
def _log1p(build: Builder, node: Node) -> Value:
    """Scaling by how much of x survived the addition makes up for its rounding."""
    x = operand(node, 0)
    total = build("Add", x, 1.0)
    scaled = build("Mul", build("Log", total), build("Div", x, build("Sub", total, 1.0)))
    unchanged = build("Or", build("Equal", total, 1.0), build("Equal", x, np.inf))
    return build("Where", unchanged, x, scaled)


@rewrites("LRN")
def _local_response(build: Builder, node: Node) -> Value:
    """The mean over neighbouring channels is a pooling, once channels are the rows of an image."""
    x = operand(node, 0)
    settings = defaults_of(node.op_type, node.version) | node.attributes
    size = settings["size"]
    squares = build("Unsqueeze", build("Reshape", build("Mul", x, x), [0, 0, -1]), [1])
    pads = ((size - 1) // 2, 0, size // 2, 0)
    means = build("AveragePool", squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    scaled = build("Mul", build("Reshape", means, build("Shape", x)), settings["alpha"])
    return build("Div", x, build("Pow", build("Add", scaled, settings["bias"]), settings["beta"]))


@rewrites("SpaceToDepth")
def _space_to_depth(build: Builder, node: Node) -> Value:
    x, block = operand(node, 0), node.attributes["blocksize"]
    reduced = build("Div", build("Shape", x), [1, 1, block, block])
    sizes = build("Gather", build("Concat", reduced, [block], axis=0), [0, 1, 2, 4, 3, 4])
    channels_first = node.attributes.get("mode") == "CRD"
    order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    moved = build("Transpose", build("Reshape", x, sizes, allowzero=1), perm=order)
    return build("Reshape", moved, build("Mul", reduced, [1, block**2, 1, 1]), allowzero=1)


@rewrites("SimplifiedLayerNormalization")
def _root_mean_square(build: Builder, node: Node) -> Value:
    if len(node.outputs) > 1:
        raise Refusal("the format has only its first output")
    x, axis = operand(node, 0), node.attributes.get("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(shape_of(x))))
    mean = build("ReduceMean", build("Mul", x, x), axes)
    root = build("Sqrt", build("Add", mean, node.attributes.get("epsilon", 1e-5)))
    return build("Mul", build("Div", x, root), node.inputs[1])


@rewrites("BiasGelu", "FastGelu", "Gelu", domain=MICROSOFT)
def _gelu(build: Builder, node: Node) -> Value:
    x, bias = operand(node, 0), node.input(1)
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    return build("Gelu", x if bias is None else build("Add", x, bias), approximate=approximate)


@rewrites("Shrink")
def _shrink(build: Builder, node: Node) -> Value:
    """The standard's definition would round `bias` and `lambd` to the input's type."""
    x, settings = operand(node, 0), defaults_of(node.op_type, node.version) | node.attributes
    bias, limit = settings["bias"], settings["lambd"]
    real = build("Cast", x, to=dtypes.to_code(dtypes.FLOAT32))
    above = build("Where", build("Greater", real, limit), build("Sub", real, bias), 0.0)
    shrunk = build("Where", build("Less", real, -limit), build("Add", real, bias), above)
    return build("Cast", shrunk, to=dtypes.to_code(dtype_of(x)))
