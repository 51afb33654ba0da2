"""Spells the QLinear operators as a file in QDQ form would, so that one set of rules takes both."""

from typing import Any

import numpy as np

from tenserve_engine.ir import Value
from tenserve_engine.ir.dtypes import INT32
from tenserve_engine.passes.patterns import microsoft, ops
from tenserve_engine.passes.quantized.grids import BYTES, constant_of
from tenserve_engine.passes.queries import input_of, is_float32, number
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_UNARY = "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax"


def _inputs(edit: Editor, first: int, count: int) -> list[Value | None]:
    return [input_of(edit.result, position) for position in range(first, first + count)]


def _is_fixed(zero: Value | None, size: int = 1) -> bool:
    return zero is None or (zero.constant is not None and zero.shape in ((), (1,), (size,)))


def _real(edit: Editor, position: int) -> Value | None:
    """The operand at `position`, dequantized by the one scale and zero point that follow it."""
    x, scale, zero = _inputs(edit, position, 3)
    if x is None or x.dtype not in BYTES or number(scale) is None or not _is_fixed(zero):
        return None
    return edit.add("DequantizeLinear", x, scale, zero)


def _real_weight(edit: Editor, axis: int) -> Value | None:
    """The weight of a product, whose filters lie along `axis`."""
    weight, scale, zero = _inputs(edit, 3, 3)
    if weight is None or weight.constant is None or weight.dtype not in BYTES or not weight.rank:
        return None
    filters = weight.constant.shape[axis]
    if not (scale and is_float32(scale) and _is_fixed(scale, filters) and _is_fixed(zero, filters)):
        return None
    return edit.add("DequantizeLinear", weight, scale, zero, axis=axis)


def _real_bias(edit: Editor, bias: Value) -> Value | None:
    """An int32 bias, which counts in the product of the two operands' scales."""
    x_scale, scale = (constant_of(input_of(edit.result, position)) for position in (1, 4))
    if bias.constant is None or bias.dtype != INT32 or x_scale is None or scale is None:
        return None
    if bias.rank != 1 or scale.size not in (1, bias.constant.size):
        return None
    return Value.of(bias.constant.astype(np.float32) * (x_scale.ravel() * scale.ravel()))


def _stored(edit: Editor, y: Value, position: int) -> Value | None:
    """`y`, quantized by the scale and zero point at `position`."""
    (scale, zero), dtype = _inputs(edit, position, 2), edit.result.dtype
    if dtype not in BYTES or number(scale) is None or not _is_fixed(zero):
        return None
    return edit.add("QuantizeLinear", y, scale, zero or Value.of(np.zeros((), dtype)))


@rule(lambda x: microsoft.QLinearConv(x))
def channels_last_convolution(edit: Editor, x: Value) -> Replacement:
    attributes, others = edit.attributes(edit.result), edit.root.inputs[1:]
    if not attributes.pop("channels_last"):
        return edit.add("QLinearConv", x, *others, **attributes)
    if not x.rank:
        return None
    image = edit.add("Transpose", x, perm=(0, x.rank - 1, *range(1, x.rank - 1)))
    y = edit.add("QLinearConv", image, *others, **attributes)
    return edit.add("Transpose", y, perm=(0, *range(2, x.rank), 1))


@rule(lambda: ops.QLinearConv())
def spell_convolution(edit: Editor) -> Replacement:
    x, weight, given = _real(edit, 0), _real_weight(edit, 0), input_of(edit.result, 8)
    bias = given and _real_bias(edit, given)
    if not x or not weight or (given and not bias):
        return None
    return _stored(edit, edit.add("Conv", x, weight, bias, **edit.root.attributes), 6)


@rule(lambda: ops.QLinearMatMul())
def spell_matmul(edit: Editor) -> Replacement:
    a, b = _real(edit, 0), _real(edit, 3) or _real_weight(edit, -1)
    return _stored(edit, edit.add("MatMul", a, b), 6) if a and b and (b.rank or 0) > 1 else None


@rule(lambda: microsoft.QGemm())
def spell_gemm(edit: Editor) -> Replacement:
    attributes, given = edit.attributes(edit.result), input_of(edit.result, 6)
    x, weight = _real(edit, 0), _real_weight(edit, 0 if attributes["transB"] else -1)
    bias = given and _real_bias(edit, given)
    if not x or not weight or (given and not bias) or (x.rank, weight.rank) != (2, 2):
        return None
    y = edit.add("Gemm", x, weight, bias, beta=attributes["alpha"], **attributes)
    return _stored(edit, y, 7) if input_of(edit.result, 7) else y


@rule(lambda: microsoft.any_of("QLinearAdd", "QLinearMul")())
def spell_binary(edit: Editor) -> Replacement:
    a, b = _real(edit, 0), _real(edit, 3)
    return _stored(edit, edit.add(_standard_name(edit), a, b), 6) if a and b else None


@rule(lambda: microsoft.any_of(*(f"QLinear{name}" for name in _UNARY))())
def spell_unary(edit: Editor) -> Replacement:
    x = _real(edit, 0)
    attributes: dict[str, Any] = dict(edit.root.attributes)
    if not x or attributes.pop("channels_last", 0) or attributes.pop("opset", 13) < 13:
        return None
    if not attributes.get("count_include_pad"):
        return _stored(edit, edit.add(_standard_name(edit), x, **attributes), 3)
    # This pool divides by its whole window, as opset 18's does unless it has `ceil_mode`.
    window = _padded_for_ceil_mode(attributes) if attributes.get("ceil_mode") else attributes
    if window is None:
        return None
    return _stored(edit, edit.add_node("AveragePool", "", 18, [x], window)[0], 3)


def _padded_for_ceil_mode(attributes: dict[str, Any]) -> dict[str, Any] | None:
    """The same windows, from more padding in place of `ceil_mode`, if that holds for any size."""
    kernel = np.array(attributes["kernel_shape"])
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    before, after = np.reshape(attributes.get("pads") or (0, 0) * len(kernel), (2, -1))
    after = np.minimum(after + (attributes.get("strides") or 1) - 1, kernel - 1)
    if (before + after < kernel - 1).any():  # A short input would get a window that it has not.
        return None
    return attributes | {"ceil_mode": 0, "pads": (*before.tolist(), *after.tolist())}


@rule(lambda: microsoft.QLinearConcat())
def spell_concatenation(edit: Editor) -> Replacement:
    count = len(edit.root.inputs)
    parts = [_real(edit, position) for position in range(2, count, 3)]
    if not parts or not all(parts) or count % 3 != 2:
        return None
    return _stored(edit, edit.add("Concat", *parts, **edit.root.attributes), 0)


def _standard_name(edit: Editor) -> str:
    return edit.root.op_type.removeprefix("QLinear")


RULES = [
    channels_last_convolution,
    spell_convolution,
    spell_matmul,
    spell_gemm,
    spell_binary,
    spell_unary,
    spell_concatenation,
]
KINDS = frozenset(kind for each in RULES for kind in each.kinds or ())
