"""Turns products with weights into the fused operators, which then absorb what follows them."""

import math
from typing import Any

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Array, Value
from tenserve_engine.ops.fused import quantized
from tenserve_engine.passes.patterns import Pattern, fused, ops
from tenserve_engine.passes.queries import (
    along_axis,
    input_of,
    is_float32,
    may_equal,
    producer_of,
)
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

# The position of each fused product's bias. Its residual comes next.
_BIAS = {
    "Linear": 2,
    "BlockLinear": 4,
    "Conv": 2,
    "ConvTranspose": 2,
    "IntegerLinear": quantized.BIAS,
    "IntegerConv": quantized.BIAS,
}


def any_product() -> Pattern:
    return fused.any_of(*_BIAS)().named("product")


def changed(edit: Editor, product: Value, inputs: dict[int, Value], **attributes: Any) -> Value:
    """A copy of a fused product with some inputs and attributes replaced."""
    node = producer_of(product)
    positions = range(max([len(node.inputs) - 1, *inputs]) + 1)
    operands = (inputs.get(position) or input_of(product, position) for position in positions)
    return edit.fuse(node.op_type, *operands, **node.attributes | attributes)


@rule(lambda x, weight: ops.MatMul(x, weight))
def matmul_to_linear(edit: Editor, x: Value, weight: Value) -> Replacement:
    if weight.constant is None:
        return None
    if weight.rank != 2:
        return Decline(f"a dense layer needs a weight of rank 2, not {weight.rank}")
    if not is_float32(x, weight):
        return Decline("a dense layer needs float32 operands")
    return edit.fuse("Linear", x, weight)


@rule(lambda x, weight: ops.Gemm(x, weight))
def gemm_to_linear(edit: Editor, x: Value, weight: Value) -> Replacement:
    result = edit.result
    attributes, bias = edit.attributes(result), input_of(result, 2)
    if weight.constant is None:
        return Decline("a dense layer needs a constant weight")
    if (x.rank, weight.rank) != (2, 2) or not is_float32(x, weight):
        return Decline("a dense layer needs operands that are known to be float32 matrices")
    vector = along_axis(bias, result, -1) if bias else None
    if bias and vector is None:
        return Decline("a dense layer needs a bias that is one finite constant for each column")
    if attributes["alpha"] != 1:
        return Decline(f"a dense layer needs an alpha of 1, not {attributes['alpha']:g}")
    return edit.fuse(
        "Linear",
        edit.add("Transpose", x, perm=(1, 0)) if attributes["transA"] else x,
        Value.of(weight.constant.T) if attributes["transB"] else weight,
        None if vector is None else Value.of(vector * np.float32(attributes["beta"])),
    )


@rule(lambda x, weight: ops.any_of("Conv", "ConvTranspose")(x, weight))
def convolution_to_fused(edit: Editor, x: Value, weight: Value) -> Replacement:
    result = edit.result
    bias = input_of(result, 2)
    if weight.constant is None:
        return Decline("a fused convolution needs a constant weight")
    if not result.shape or not is_float32(x, weight, bias):
        return Decline("a fused convolution needs float32 operands of known rank")
    if bias and (bias.constant is None or bias.shape != result.shape[1:2]):
        return Decline("a fused convolution needs a bias that is one constant for each channel")
    return edit.fuse(edit.root.op_type, x, weight, bias, **edit.attributes(result))


@rule(lambda x, scale, bias, mean, variance: ops.BatchNormalization(x, scale, bias, mean, variance))
def batch_norm_to_affine(edit: Editor, x: Value, **parameters: Value) -> Replacement:
    attributes = edit.attributes(edit.result)
    if len(edit.root.outputs) > 1 or attributes.get("training_mode"):
        return Decline("a batch norm in training mode cannot be folded")
    arrays = {name: p.constant for name, p in parameters.items() if p.constant is not None}
    if len(arrays) < len(parameters) or not x.shape or not is_float32(x):
        return Decline("folding a batch norm needs constant statistics, and float32 of known rank")
    if any(array.shape != x.shape[1:2] for array in arrays.values()):
        return Decline("folding a batch norm needs one of each statistic for each channel")
    scale = arrays["scale"] / np.sqrt(arrays["variance"].astype(np.float64) + attributes["epsilon"])
    shift = arrays["bias"] - arrays["mean"] * scale
    per_channel = -1, *[1] * (len(x.shape) - 2)
    factor, term = (array.astype(np.float32).reshape(per_channel) for array in (scale, shift))
    if not np.isfinite([factor, term]).all():
        return Decline("folding the batch norm would give a factor that is not finite")
    return edit.add("Add", edit.add("Mul", x, Value.of(factor)), Value.of(term))


def _open_bias(edit: Editor, product: Value) -> int | None:
    """The position of the bias, if nothing comes after it yet."""
    position = _BIAS[producer_of(product).op_type]
    closed = input_of(product, position + 1) or edit.attributes(product)["activation"]
    return None if closed else position


def _per_channel(product: Value, constant: Value) -> Array | None:
    is_linear = producer_of(product).op_type.endswith("Linear")
    return along_axis(constant, product, -1 if is_linear else 1)


def _bias_of(product: Value, position: int) -> Array:
    bias = input_of(product, position)
    return np.zeros((), np.float32) if bias is None or bias.constant is None else bias.constant


@rule(lambda constant: ops.any_of("Add", "Sub")(any_product(), constant))
def absorb_bias(edit: Editor, product: Value, constant: Value) -> Replacement:
    position, term = _open_bias(edit, product), _per_channel(product, constant)
    if position is None or term is None:
        return None
    total = _bias_of(product, position) + (term if edit.root.op_type == "Add" else -term)
    return changed(edit, product, {position: Value.of(total)})


@rule(
    lambda constant: ops.Mul(
        fused.any_of("Linear", "Conv", "ConvTranspose")().named("product"), constant
    )
)
def absorb_scale(edit: Editor, product: Value, constant: Value) -> Replacement:
    factor, weight = _per_channel(product, constant), input_of(product, 1)
    if factor is None or weight is None or weight.constant is None or not _open_bias(edit, product):
        return None
    if edit.readers(weight) > 1:
        return Decline("folding a scale into a shared weight would store that weight twice")
    axis = 0 if producer_of(product).op_type == "Conv" else 1
    if weight.constant.shape[axis] != len(factor):
        return None
    scaled = weight.constant * factor.reshape(-1, *[1] * (weight.constant.ndim - axis - 1))
    return changed(edit, product, {1: Value.of(scaled), 2: Value.of(_bias_of(product, 2) * factor)})


@rule(lambda residual: ops.Add(any_product(), residual))
def absorb_residual(edit: Editor, product: Value, residual: Value) -> Replacement:
    """Add a residual inside the product. One that turns out to broadcast is only slower."""
    position, ours, theirs = _open_bias(edit, product), product.shape, residual.shape
    if position is None or not ours or not may_equal(ours, theirs or ()) or residual is product:
        return None
    if not is_float32(residual) or producer_of(product).op_type == "ConvTranspose":
        return None
    return changed(edit, product, {position + 1: residual})


@rule(lambda x: ops.Reshape(fused.Linear(ops.Reshape(x).named("rows")).named("product")))
def skip_flattening(edit: Editor, x: Value, rows: Value, product: Value) -> Replacement:
    """Drop the reshapes to and from a matrix that Gemm needed, since Linear takes any rank."""
    result = edit.result.shape
    if not x.shape or not rows.shape or not product.shape or not _open_bias(edit, product):
        return None
    if x.shape[-1] != rows.shape[-1] or result != (*x.shape[:-1], product.shape[-1]):
        return None
    return changed(edit, product, {0: x})


def _fill_of(value: Value | None) -> float:
    """A constant's one number. It is 0 if left out, and NaN, which equals nothing, if unknown."""
    if value is None:
        return 0
    return math.nan if value.constant is None or value.constant.size != 1 else value.constant.item()


@rule(lambda x: fused.any_of("Conv", "IntegerConv")(ops.Pad(x).named("padded")))
def absorb_padding(edit: Editor, x: Value, padded: Value) -> Replacement:
    result, rank = edit.result, x.rank
    padding, own = edit.attributes(padded), edit.attributes(result)
    amounts, value = input_of(padded, 1), input_of(padded, 2)
    pads = padding.get("pads") if amounts is None else amounts.constant
    if pads is None or not rank or len(pads) != 2 * rank or input_of(padded, 3):
        return None
    before, after = np.reshape(pads, (2, rank))
    zero = input_of(result, quantized.X_ZERO) if edit.root.op_type == "IntegerConv" else None
    if padding["mode"] != "constant" or padding.get("value") or _fill_of(value) != _fill_of(zero):
        return Decline("a convolution absorbs only padding with zeros")
    if min(pads) < 0 or before[:2].any() or after[:2].any():
        return Decline("a convolution absorbs only padding that widens its spatial axes")
    if own["auto_pad"] not in ("NOTSET", "VALID") or len(own["pads"]) not in (0, 2 * rank - 4):
        return None
    if own["auto_pad"] == "VALID" and any(own["pads"]):
        return None
    total = np.concatenate([before[2:], after[2:]]) + (own["pads"] or 0)
    return changed(edit, result, {0: x}, pads=tuple(total.tolist()), auto_pad="NOTSET")


LOWERING = [matmul_to_linear, gemm_to_linear, convolution_to_fused]
RULES = [
    *LOWERING,
    batch_norm_to_affine,
    absorb_bias,
    absorb_scale,
    absorb_residual,
    skip_flattening,
    absorb_padding,
]
