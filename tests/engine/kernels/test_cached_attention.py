"""Paged attention and quantized table look-ups, in more forms than the test decoders reach."""

import numpy as np
import pytest

from tenserve_engine import RunOptions, load
from tenserve_engine.compile.pipeline import CompileOptions, compile_program
from tenserve_engine.generation.kv_cache import KVCache
from tenserve_engine.ir import Graph, Node, TensorType, Value, dims
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS
from tenserve_engine.ops.nn.attention.core import Band, attend
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.storage.cache import Cache
from tests.support.arrays import normal
from tests.support.oracle import assert_same, microsoft
from tests.support.planning import assert_kernels_agree, kernels_used

LENGTH, OFFSET = 600, 128
FORMS = {
    "grouped": (6, 2, 64, 64, {}),
    "wide heads": (2, 2, 136, 80, {"window": 300}),
    "narrow heads": (7, 1, 10, 6, {"window": 1}),
    "capped, with sinks": (2, 1, 16, 16, {"softcap": 2.0, "window": 65, "sinks": True}),
}


def attention_over(operands, kernels, attributes):
    """The program of one CachedAttention node, with the operands' token axes left open."""
    tokens, inputs = dims.symbol("tokens"), []
    for index, x in enumerate(operands):
        shape = tuple(tokens if size == LENGTH else size for size in x.shape)
        inputs.append(Value(f"x{index}", TensorType(x.dtype, shape)))
    node = Node("CachedAttention", [*inputs], [Value("y")], attributes, 1, FUSED)
    options = CompileOptions(threads=4, cache=Cache(None), kernels=kernels)
    program = compile_program(Graph(inputs, node.outputs, [node]), BUILT_IN, options)
    assert program.has_kernels == kernels
    return program


@pytest.mark.parametrize("kernels", [False, True], ids=["numpy", "kernels"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_attention_is_the_same_however_a_sequence_is_cut(form, kernels):
    heads, shared, depth, value_depth, settings = form
    settings = {"scale": 0.3, "offset": OFFSET, **settings}
    sinks = [normal(heads)] if settings.pop("sinks", False) else []
    sizes = (heads, depth), (shared, depth), (shared, value_depth)
    operands = [normal(1, LENGTH, count, size).swapaxes(1, 2) for count, size in sizes]
    cache = KVCache(12, OFFSET + shared * (depth + value_depth) * PAGE_TOKENS, LENGTH)
    cache.page_table[3] = np.random.default_rng(0).permutation(12)[:10]
    state = [np.arange(LENGTH), np.full(LENGTH, 3), cache.page_table, cache.pool, *sinks]
    program = attention_over(operands + state, kernels, settings)

    def in_pieces(ends, threads):
        cache.pool[:] = np.nan
        results = []
        for piece in map(slice, [0, *ends], ends):
            inputs = [x[:, :, piece] for x in operands] + [x[piece] for x in state[:2]] + state[2:]
            results.append(program.run(inputs, RunOptions(threads=threads))["y"])
        assert np.isnan(cache.pool[:, :OFFSET]).all()
        return np.concatenate(results, 2)

    whole = in_pieces([LENGTH], 1)
    band, softcap = Band(0, settings.get("window", 0) - 1), settings.get("softcap", 0)
    expected, _ = attend(
        *operands, scale=0.3, softcap=softcap, band=band, sinks=next(iter(sinks), None)
    )
    assert_same(whole, expected)
    cut = in_pieces([1, 2, 63, 64, 65, 130, 255, 256, 257, 511, 513, 598, 599, LENGTH], 4)
    assert_same(cut, whole, rtol=0, atol=0 if kernels else 1e-5)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rows_of_a_quantized_table(bits, has_zero_points):
    random = np.random.default_rng(bits)
    codes = random.integers(0, 256, (9, 80 * bits // 8), np.uint8)
    zero_points = random.integers(0, 256, (9, -(-3 * bits // 8)), np.uint8)
    indices = np.array([[0, 8, -9], [-1, 4, 4]])
    operands = [codes, indices, normal(9, 3), zero_points if has_zero_points else None]
    case = microsoft(
        "GatherBlockQuantized", operands, constants=(0, 2, 3), bits=bits, block_size=32
    )
    assert kernels_used(case.model, case.feeds) == {"kernels.nbits.native.lookup.look_up"}
    outside = {"x1": np.array([[9, -10, 2**40], [0, 1, -(2**63)]])}
    for feeds in case.feeds, outside:
        assert_kernels_agree(case.model, feeds, load(case.model, kernels=False).run(feeds))
