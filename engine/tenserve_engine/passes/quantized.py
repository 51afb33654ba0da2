"""Turns products with quantized weights into the fused operators."""

from functools import partial

import numpy as np

from tenserve_engine.ir import Value
from tenserve_engine.ops.microsoft.block_quantized import MatMulNBits
from tenserve_engine.passes.patterns import microsoft, ops
from tenserve_engine.passes.queries import input_of, is_float32
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule
from tenserve_engine.storage.cache import Cache

_BYTES = np.dtype(np.uint8), np.dtype(np.int8)
_ONE_NUMBER = (), (1,)


def _block_quantized_to_linear(edit: Editor, x: Value, cache: Cache) -> Replacement:
    """The expanded weight goes into the cache, so that only one is in private memory at a time."""
    parts = [input_of(edit.result, position) for position in range(1, 5)]
    bias, attributes = input_of(edit.result, 5), edit.attributes(edit.result)
    if not is_float32(x, bias) or any(part and part.constant is None for part in parts):
        return None
    arrays = [None if part is None else part.constant for part in parts]
    if bias and bias.shape != (attributes["N"],):
        return None
    packed, scales, *optional = arrays
    if packed is None or scales is None:
        return None
    weight = cache.array(
        f"dequantized by {attributes}, given {[part is not None for part in parts]}",
        [array for array in arrays if array is not None],
        lambda: MatMulNBits(**attributes).weights(packed, scales, *optional).dequantized(),
    )
    product = edit.fuse("Linear", x, Value.of(weight.T))
    return edit.add("Add", product, bias) if bias else product


@rule(lambda x, weight, scale: ops.Mul(ops.Cast(ops.MatMulInteger(x, weight).named("sums")), scale))
def fuse_integer_linear(
    edit: Editor, x: Value, weight: Value, sums: Value, scale: Value
) -> Replacement:
    if weight.constant is None or weight.rank != 2 or not x.rank:
        return None
    if x.dtype not in _BYTES or weight.dtype not in _BYTES or not is_float32(scale):
        return None
    x_zero, weight_zero = input_of(sums, 2), input_of(sums, 3)
    per_column = *_ONE_NUMBER, weight.constant.shape[1:]
    if any(value and value.shape not in per_column for value in (scale, weight_zero)):
        return None
    if x_zero and x_zero.shape not in _ONE_NUMBER:
        return None
    return edit.fuse("IntegerLinear", x, weight, x_zero, weight_zero, scale)


def rules(cache: Cache) -> list[Rule]:
    blocks = rule(lambda x: microsoft.MatMulNBits(x))
    return [blocks(partial(_block_quantized_to_linear, cache=cache)), fuse_integer_linear]
