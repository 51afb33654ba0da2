"""Spells out ONNX Runtime's fused operators in standard ones, which the other rules then fuse."""

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Value
from tenserve_engine.ir.dtypes import FLOAT32, to_code
from tenserve_engine.ops.registry import MICROSOFT, NEWEST
from tenserve_engine.passes.attention import merge_heads, split_heads
from tenserve_engine.passes.patterns import microsoft
from tenserve_engine.passes.queries import input_of, integers, is_float32
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

# The standard operator's attributes, in the order in which their values are listed.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
_NOT_FLOAT32 = Decline("only its float32 form is spelled out for fusion")


def _scalar(number: float) -> Value:
    return Value.of(np.array(number, np.float32))


def _inputs(edit: Editor, *positions: int) -> list[Value | None]:
    return [input_of(edit.result, position) for position in positions]


def _plus(edit: Editor, x: Value, term: Value | None) -> Value:
    return edit.add("Add", x, term) if term else x


def _is_row(bias: Value | None, x: Value) -> bool:
    return bias is None or (bool(x.shape) and bias.shape == (x.shape or ())[-1:])


def _activated(edit: Editor, x: Value, name: str, parameters: tuple[float, ...]) -> Value | Decline:
    if name == "Clip" and len(parameters) == 2:
        return edit.add("Clip", x, *map(_scalar, parameters))
    if name in _ACTIVATIONS and len(_ACTIVATIONS[name]) == len(parameters):
        return edit.add(name, x, **dict(zip(_ACTIVATIONS[name], parameters, strict=True)))
    return Decline(f"its activation, {name}, is not spelled out for fusion") if name else x


@rule(lambda x, weight: microsoft.FusedConv(x, weight))
def fused_convolution(edit: Editor, x: Value, weight: Value) -> Replacement:
    attributes, (bias, residual) = edit.attributes(edit.result), _inputs(edit, 2, 3)
    name, parameters = attributes.pop("activation"), attributes.pop("activation_params")
    if not is_float32(x, weight, bias, residual):
        return _NOT_FLOAT32
    y = _plus(edit, edit.add("Conv", x, weight, bias, **attributes), residual)
    return _activated(edit, y, name, parameters)


@rule(lambda a, b: microsoft.FusedGemm(a, b))
def fused_gemm(edit: Editor, a: Value, b: Value) -> Replacement:
    attributes = edit.attributes(edit.result)
    listed = (attributes.pop(f"activation_{name}") for name in ("alpha", "beta", "gamma"))
    parameters, name = tuple(x for x in listed if x is not None), attributes.pop("activation")
    # ONNX Runtime's takes a vector for one row, as the standard's did in opset 13.
    (y,) = edit.add_node("Gemm", "", 13, [a, b, *_inputs(edit, 2)], attributes)
    return _activated(edit, y, name, parameters) if is_float32(a, b) else _NOT_FLOAT32


@rule(lambda a, b: microsoft.any_of("FusedMatMul", "TransposeMatMul")(a, b))
def fused_matmul(edit: Editor, a: Value, b: Value) -> Replacement:
    attributes = edit.attributes(edit.result)
    if attributes["transBatchA"] or attributes["transBatchB"]:
        return Decline("a product that transposes its batch axes is not spelled out for fusion")
    if not is_float32(a, b):
        return _NOT_FLOAT32
    factors = []
    for x, transposed in (a, attributes["transA"]), (b, attributes["transB"]):
        if not x.rank or x.rank < 2:
            return Decline("a product of vectors or of unknown ranks is not spelled out for fusion")
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        factors.append(edit.add("Transpose", x, perm=order) if transposed else x)
    return edit.add("Mul", edit.add("MatMul", *factors), _scalar(attributes["alpha"]))


def _rescaled_product(edit: Editor, *operands: Value | None) -> Value | None:
    x, weight, x_scale, weight_scale, x_zero, weight_zero, bias = operands
    if not (x and weight and weight.shape and x_scale and weight_scale):
        return None
    per_column = weight_scale.shape in ((), (1,), weight.shape[-1:]) and _is_row(bias, weight)
    if not per_column or x_scale.shape not in ((), (1,)):
        return None
    if not is_float32(x_scale, weight_scale, bias):
        return None
    sums = edit.add("MatMulInteger", x, weight, x_zero, weight_zero)
    floats = edit.add("Cast", sums, to=to_code(FLOAT32))
    return _plus(edit, edit.add("Mul", floats, edit.add("Mul", x_scale, weight_scale)), bias)


@rule(lambda: microsoft.MatMulIntegerToFloat())
def integer_product(edit: Editor) -> Replacement:
    return _rescaled_product(edit, *_inputs(edit, *range(7)))


@rule(lambda x, weight, scale: microsoft.DynamicQuantizeMatMul(x, weight, scale))
def dynamic_integer_product(edit: Editor, x: Value, weight: Value, scale: Value) -> Replacement:
    if not is_float32(x):
        return None
    levels, x_scale, x_zero = edit.add_node("DynamicQuantizeLinear", "", NEWEST, [x], {}, 3)
    return _rescaled_product(edit, levels, weight, x_scale, scale, x_zero, *_inputs(edit, 3, 4))


def _self_attention(
    edit: Editor, projected: Value | None, mask: Value | None, bias: Value | None
) -> Value | Decline:
    attributes = edit.attributes(edit.result)
    width = projected.shape[-1] if projected and projected.shape and projected.rank == 3 else None
    if not isinstance(width, int) or len(edit.root.outputs) > 1:
        return Decline("fused attention needs projections of a fixed width, and has no cache")
    widths = attributes["qkv_hidden_sizes"] or (width // 3,) * 3
    if len(widths) != 3 or sum(widths) != width:
        return Decline(
            "the widths of the queries, keys and values do not add up to that of the weight"
        )
    parts = edit.add_node("Split", "", NEWEST, [projected, integers(*widths)], {"axis": 2}, 3)
    kept = {k: attributes[k] for k in ("num_heads", "mask_filter_value", "scale", "unidirectional")}
    return edit.add_node("MultiHeadAttention", MICROSOFT, 1, [*parts, None, mask, bias], kept)[0]


@rule(lambda x, weight: microsoft.Attention(x, weight))
def projected_attention(edit: Editor, x: Value, weight: Value) -> Replacement:
    bias, mask, past, attention_bias = _inputs(edit, 2, 3, 4, 5)
    if past or weight.rank != 2 or not _is_row(bias, weight) or not is_float32(x, weight, bias):
        return Decline(
            "fused attention needs a float32 weight matrix and bias vector, and no cache"
        )
    projected = _plus(edit, edit.add("MatMul", x, weight), bias)
    return _self_attention(edit, projected, mask, attention_bias)


@rule(lambda: microsoft.QAttention())
def quantized_attention(edit: Editor) -> Replacement:
    mask, past = _inputs(edit, 5, 8)
    projected = None if past else _rescaled_product(edit, *_inputs(edit, 0, 1, 3, 4, 6, 7, 2))
    return _self_attention(edit, projected, mask, None)


@rule(lambda query, key, value: microsoft.MultiHeadAttention(query, key, value))
def multi_head_attention(edit: Editor, query: Value, key: Value, value: Value) -> Replacement:
    attributes, (bias, mask, added) = edit.attributes(edit.result), _inputs(edit, 3, 4, 5)
    heads, causal = attributes["num_heads"], bool(attributes["unidirectional"])
    has_cache = len(edit.root.inputs) > 6 or len(edit.root.outputs) > 1
    if bias or added or has_cache:
        return Decline("fused attention takes no bias or cache, and has only one output")
    # With an infinite penalty a row may see no key, and then has a meaning of its own.
    if not np.isfinite(attributes["mask_filter_value"]):
        return Decline("fused attention needs a finite mask_filter_value")
    shapes = [x.shape or () for x in (query, key, value)]
    if set(map(len, shapes)) != {3} or not is_float32(query, key, value):
        return Decline("fused attention needs float32 queries, keys and values of rank 3")
    _, lengths, widths = zip(*shapes, strict=True)
    depths = [w // heads for w in widths if isinstance(w, int) and w and w % heads == 0]
    if len(depths) < 3 or (causal and lengths[0] != lengths[1]):
        return Decline(
            "fused attention needs fixed head widths and, if causal, as many keys as queries"
        )
    penalties = None
    if mask:
        counts = edit.add("Shape", query, end=2), edit.add("Shape", key, start=1, end=2)
        sizes = edit.add("Concat", *counts, axis=0)
        penalties = edit.fuse("PaddingBias", mask, sizes, penalty=attributes["mask_filter_value"])
    split = (
        split_heads(edit, query, heads, depths[0]),
        split_heads(edit, key, heads, depths[1], order=(0, 2, 3, 1)),
        split_heads(edit, value, heads, depths[2]),
    )
    scale = attributes["scale"] or depths[0] ** -0.5
    attended = edit.fuse("Attention", *split, penalties, scale=scale, causal=causal)
    return merge_heads(edit, attended, heads * depths[2])


@rule(lambda x: microsoft.any_of("Gelu", "BiasGelu", "FastGelu", "QuickGelu")(x))
def gelu(edit: Editor, x: Value) -> Replacement:
    result, name = edit.result, edit.root.op_type
    bias = input_of(result, 1)
    if not is_float32(x, bias) or not _is_row(bias, x):
        return Decline("a fused GELU needs float32, and a bias along the last axis")
    if name == "QuickGelu":
        return edit.add("Swish", x, alpha=edit.attributes(result)["alpha"])
    approximate = "tanh" if name == "FastGelu" else "none"
    return edit.add("Gelu", _plus(edit, x, bias), approximate=approximate)


RULES = [
    gelu,
    fused_convolution,
    fused_gemm,
    fused_matmul,
    integer_product,
    dynamic_integer_product,
    projected_attention,
    quantized_attention,
    multi_head_attention,
]
