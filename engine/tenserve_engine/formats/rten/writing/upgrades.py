"""Operators that the format has, in forms that it lacks: old opsets and rarer attributes."""

from functools import partial

import numpy as np

from tenserve_engine.formats.rten.schema import OPSET, OTHER_OPSETS, REDUCTIONS
from tenserve_engine.formats.rten.writing.builder import (
    Builder,
    Refusal,
    dtype_of,
    operand,
    rewrites,
    shape_of,
)
from tenserve_engine.formats.rten.writing.narrowing import INT32_MAX, INT32_MIN
from tenserve_engine.ir import Node, Value, dtypes
from tenserve_engine.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64

# The attributes of older opsets that are now inputs, from input 1 on.
_NOW_INPUTS = {
    "Clip": ("min", "max"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
}
_DEFAULT_ACTIVATIONS = {"GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


@rewrites(*_NOW_INPUTS)
def _attributes_as_inputs(build: Builder, node: Node) -> None:
    if "k" in node.attributes:
        node.attributes["k"] = (node.attributes["k"],)
    if node.attributes.get("axes") == ():
        del node.attributes["axes"]
    for position, attribute in enumerate(_NOW_INPUTS[node.op_type], start=1):
        build.promote(attribute, position)


@rewrites("DFT")
def _dft(build: Builder, node: Node) -> None:
    if node.version < 20:
        node.attributes.setdefault("axis", 1)
        build.promote("axis", 2)


@rewrites("Scatter")
def _scatter(build: Builder, node: Node) -> None:
    node.op_type, node.version = "ScatterElements", OPSET


@rewrites("ScatterElements", "ScatterND")
def _scatter_of_bools(build: Builder, node: Node) -> None:
    if node.outputs[0].dtype == BOOL and node.attributes.get("reduction") == "add":
        node.attributes["reduction"] = "max"


@rewrites("Shape")
def _shape(build: Builder, node: Node) -> None:
    node.attributes = {
        name: min(max(at, INT32_MIN), INT32_MAX) for name, at in node.attributes.items()
    }


@rewrites("Softmax", "LogSoftmax")
def _softmax(build: Builder, node: Node) -> Value | None:
    """Before opset 13, all the axes from `axis` on form one row."""
    if node.version >= 13:
        return None
    x, axis = operand(node, 0), node.attributes.get("axis", 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:])):
        return None
    rows = build(node.op_type, build("Flatten", x, axis=axis), axis=1)
    return build("Reshape", rows, build("Shape", x), allowzero=1)


@rewrites("Pad")
def _pad(build: Builder, node: Node) -> None:
    build.promote("pads", 1)
    build.promote("value", 2)
    axes = node.input(3)
    if axes is not None:
        rank = len(shape_of(operand(node, 0)))
        starts = build("Mod", build("Cast", axes, to=dtypes.to_code(INT64)), rank)
        places = build("Concat", starts, build("Add", starts, rank), axis=0)
        pads = build("ScatterElements", [0] * 2 * rank, places, node.inputs[1])
        node.inputs = [node.inputs[0], pads, node.inputs[2]]


@rewrites("Resize", "Upsample")
def _resize(build: Builder, node: Node) -> Value | None:
    if node.op_type == "Upsample" or node.version < 11:
        return _resize_before_11(build, node)
    x, axes = operand(node, 0), node.attributes.pop("axes", None)
    for position in (2, 3):
        target = node.input(position)
        if axes and target is not None and target.shape != (0,):
            unchanged = [1.0] * len(shape_of(x)) if position == 2 else build("Shape", x)
            node.inputs[position] = build("ScatterElements", unchanged, axes, target)
    if node.input(3) is None:
        node.attributes.pop("keep_aspect_ratio_policy", None)
    return None


def _resize_before_11(build: Builder, node: Node) -> Value:
    """Its nearest pixel is found by rounding down on axes that grow, and up on the others."""
    build.promote("scales", 1)
    x, scales = operand(node, 0), operand(node, 1)
    mode = node.attributes.get("mode", "nearest").replace("bilinear", "linear")
    resize = partial(build, "Resize", mode=mode, coordinate_transformation_mode="asymmetric")
    grows = scales.constant is not None and bool((scales.constant >= 1).all())
    if mode != "nearest" or grows:
        return resize(x, None, scales, nearest_mode="floor")
    shrunk = resize(x, None, build("Min", scales, 1.0), nearest_mode="ceil")
    return resize(shrunk, None, build("Max", scales, 1.0), nearest_mode="floor")


@rewrites("Cast", "CastLike")
def _cast(build: Builder, node: Node) -> Value | None:
    x, target = operand(node, 0), node.outputs[0].dtype
    if target == BOOL and x.dtype != BOOL:
        if dtype_of(x).itemsize == 1:  # RTen compares only 32-bit numbers.
            x = build("Cast", x, to=dtypes.to_code(INT32))
        return build("Not", build("Equal", x, np.zeros((), dtype_of(x))))
    if target == FLOAT16 and x.dtype != FLOAT16:
        return _rounded_to_float16(build, build("Cast", x, to=dtypes.to_code(FLOAT32)))
    return None


def _rounded_to_float16(build: Builder, x: Value) -> Value:
    """The format has no float16, so round by adding a number that pushes the spare bits out."""
    magnitude = build("Abs", x)
    shifted = build("Mul", x, 2.0**13 + 1)
    normal = build("Sub", shifted, build("Sub", shifted, x))
    subnormal = build("Sub", build("Add", x, 0.75), 0.75)
    finite = build("Where", build("Less", magnitude, 2.0**-14), subnormal, normal)
    return build("Where", build("Less", magnitude, 65520.0), finite, build("Mul", x, np.inf))


@rewrites("ConstantOfShape")
def _constant_of_shape(build: Builder, node: Node) -> Value | None:
    fill = node.attributes.setdefault("value", np.zeros(1, FLOAT32))
    if fill.dtype not in (np.int8, np.uint8):
        return None
    filled = build("ConstantOfShape", node.inputs[0], value=fill.astype(INT32))
    return build("Cast", filled, to=dtypes.to_code(fill.dtype))


@rewrites(*REDUCTIONS)
def _reduction(build: Builder, node: Node) -> Value | None:
    if node.attributes.get("axes") == ():
        del node.attributes["axes"]
    x = operand(node, 0)
    never_empty = x.shape is not None and all(isinstance(n, int) and n for n in x.shape)
    if x.dtype != BOOL or never_empty:
        return None
    # The extreme of no integers is neither 0 nor 1.
    integers = build("Cast", x, to=dtypes.to_code(INT64))
    return build("Greater", build(node.op_type, integers, *node.inputs[1:], **node.attributes), 0)


@rewrites("ArgMax", "ArgMin")
def _last_extreme(build: Builder, node: Node) -> Value | None:
    if not node.attributes.pop("select_last_index", 0):
        return None
    x, axis = operand(node, 0), node.attributes.get("axis", 0)
    flipped = build("Slice", x, [-1], [INT32_MIN], [axis], [-1])
    last = build("Sub", build("Gather", build("Shape", x), axis), 1)
    return build("Sub", last, build(node.op_type, flipped, **node.attributes))


@rewrites("IsInf")
def _one_infinity(build: Builder, node: Node) -> Value | None:
    positive, negative = (node.attributes.get(f"detect_{s}", 1) for s in ("positive", "negative"))
    if positive and negative:
        return None
    wanted = np.inf if positive else -np.inf if negative else np.nan
    return build("Equal", node.inputs[0], np.array(wanted, dtype_of(operand(node, 0))))


@rewrites("GRU", "LSTM")
def _recurrent(build: Builder, node: Node) -> list[Value] | None:
    if node.input(4) is not None:
        raise Refusal("RTen would ignore its sequence_lens")
    attributes, defaults = node.attributes, _DEFAULT_ACTIVATIONS[node.op_type]
    if tuple(map(str.lower, attributes.get("activations", ()))) in (defaults, defaults * 2):
        del attributes["activations"]
    if "hidden_size" not in attributes:
        attributes["hidden_size"] = shape_of(operand(node, 2))[-1]
    if not attributes.pop("layout", 0):
        return None
    swapped = partial(build, "Transpose", perm=(1, 0, 2))
    inputs = [swapped(x) if x and at in (0, 5, 6) else x for at, x in enumerate(node.inputs)]
    outputs = [Value() for _ in node.outputs]
    steps, *states = build.add(Node(node.op_type, inputs, outputs, attributes, OPSET))
    return [build("Transpose", steps, perm=(2, 0, 1, 3)), *map(swapped, states)]


@rewrites("GridSample")
def _grid_sample(build: Builder, node: Node) -> None:
    if operand(node, 0).rank not in (4, None):
        raise Refusal("the format samples only images of two dimensions")
    if node.attributes.get("mode") in ("linear", "bilinear"):
        del node.attributes["mode"]


@rewrites("Attention")
def _attention(build: Builder, node: Node) -> None:
    """An int32 mask is read as bool, so one that is to be added must be float."""
    mask = node.input(3)
    if mask is not None and dtypes.is_integer(dtype_of(mask)):
        node.inputs[3] = build("Cast", mask, to=dtypes.to_code(FLOAT32))


@rewrites("OneHot")
def _one_hot(build: Builder, node: Node) -> None:
    """Before opset 11 a negative index selects nothing, as one that is too large still does."""
    if node.version < 11:
        indices, depth = (build("Cast", x, to=dtypes.to_code(INT64)) for x in node.inputs[:2])
        node.inputs[0] = build("Where", build("Less", indices, 0), depth, indices)


@rewrites("Dropout")
def _dropout(build: Builder, node: Node) -> list[Value] | None:
    """Before opset 10 the mask has the type of the data."""
    if node.version < 10 and len(node.outputs) > 1:
        x = operand(node, 0)
        return [x, build("ConstantOfShape", build("Shape", x), value=np.ones(1, dtype_of(x)))]
    build.promote("ratio", 1)
    return None


@rewrites("Gemm")
def _gemm(build: Builder, node: Node) -> None:
    """Before opset 29 a vector is one row, but the format's Gemm would keep it a vector."""
    a = operand(node, 0)
    if node.version < OTHER_OPSETS["Gemm"] and a.rank in (1, None):
        node.inputs[0] = build("Flatten", a, axis=-1)
