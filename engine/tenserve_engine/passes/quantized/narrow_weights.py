"""Turns products of floats and weights of a few bits into those that kernels take."""

from functools import partial

from tenserve_engine.ir import Value
from tenserve_engine.ops.microsoft.codebook_quantized import MatMulBnb4
from tenserve_engine.passes.patterns import microsoft
from tenserve_engine.passes.queries import input_of, is_float32
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule
from tenserve_engine.storage.cache import Cache


@rule(lambda x, packed, scales: microsoft.MatMulNBits(x, packed, scales))
def fuse_block_linear(edit: Editor, x: Value, packed: Value, scales: Value) -> Replacement:
    zero_points, block_of, bias = (input_of(edit.result, position) for position in (3, 4, 5))
    attributes = edit.attributes(edit.result)
    if block_of or not is_float32(x, scales, bias) or (bias and bias.shape != (attributes["N"],)):
        return None
    product = edit.fuse("BlockLinear", x, packed, scales, zero_points, **attributes)
    return edit.add("Add", product, bias) if bias else product


def _codebook_to_linear(
    edit: Editor, x: Value, packed: Value, scales: Value, cache: Cache
) -> Replacement:
    """The expanded weight goes into the cache, so that only one is in private memory at a time."""
    if packed.constant is None or scales.constant is None or not is_float32(x, scales):
        return None
    attributes, sources = edit.attributes(edit.result), [packed.constant, scales.constant]
    expand = partial(MatMulBnb4(**attributes).matrix, *sources)
    return edit.fuse("Linear", x, Value.of(cache.array(f"bnb4 {attributes}", sources, expand)))


def rules(cache: Cache) -> list[Rule]:
    codebook = rule(lambda x, packed, scales: microsoft.MatMulBnb4(x, packed, scales))
    return [fuse_block_linear, codebook(partial(_codebook_to_linear, cache=cache))]
