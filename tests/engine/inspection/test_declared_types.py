"""What a file declares is repeated only where it is true."""

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.oracle import assert_same, in_every_mode, parse


@pytest.mark.parametrize(
    ("given", "declared", "node", "reported"),
    [
        ("float[batch, 4]", "float[1, 4]", "Relu(x)", "float32[batch, 4]"),
        ("float[?, 4]", "float[1, 4]", "Relu(x)", "float32[?, 4]"),
        ("float[batch, 4]", "float[rows, 5]", "Relu(x)", "float32[rows, 4]"),
        ("float[batch, 4]", "float[4]", "Relu(x)", "float32[batch, 4]"),
        ("float[batch, 4]", "float[batch, 4]", "IsNaN(x)", "bool[batch, 4]"),
        ("float[batch, 4]", "float[1, 4]", "Slice(x, zero, one)", "float32[1, 4]"),
        ("float[batch, 4]", "int64[2, 7]", "NonZero(x)", "int64[2, 7]"),
    ],
)
def test_an_outputs_type_is_corrected_by_inference(given, declared, node, reported):
    model = load(parse(f"g ({given} x) => ({declared} y) {{ y = {node} }}", zero=[0], one=[1]))
    assert str(model.outputs[0]) == str(model.spec("y")) == reported


@in_every_mode
def test_an_empty_cache_may_lose_its_width_as_it_does_in_json(mode):
    cache = "float[batch, 2, past_length, kv_cache_dim]"
    text = f"""g (float[1, 8, 32] x, {cache} past_key, {cache} past_value) => (y, keys, values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            x, x, x, past_key, past_value, last, total)
    }}"""
    data = parse(text, domains={"com.microsoft": 1}, last=np.int32([7]), total=np.int32(8))
    model = load(data, **mode)
    example, narrow = model.example_inputs(), normal(1, 2, 0, 0)
    result = model.run(example | {"past_key": narrow, "past_value": narrow})
    assert_same(result, model.run(example))
