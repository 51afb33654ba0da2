"""Example inputs for the signatures that common exporters write."""

import numpy as np
import pytest

from tenserve_engine import InputError, load
from tests.support.arrays import normal
from tests.support.oracle import assert_same, parse

DECODER = """int64[batch, sequence] input_ids, int64[batch, total] attention_mask,
    int64[batch, sequence] position_ids, float[batch, 2, past_length, 4] past_key"""


def model_taking(signature):
    return load(parse(f"g ({signature}) => (y) {{ y = Constant<value_int=1>() }}"))


SHAPES = {
    "image": ("float[?, ?, ?, ?] x", {}, [(1, 3, 224, 224)]),
    "channels-last": ("uint8[n, h, w, 3] x", {}, [(1, 224, 224, 3)]),
    "decoder": (DECODER, {}, [(1, 8), (1, 8), (1, 8), (1, 2, 0, 4)]),
    "decoder-step": (
        DECODER,
        {"batch": 3, "sequence": 1, "past_length": 5},
        [(3, 1), (3, 6), (3, 1), (3, 2, 5, 4)],
    ),
    "recurrent": ("float[?, ?] input, float[2, ?, 8] state", {}, [(1, 512), (2, 1, 8)]),
    "unnamed-dimension": ("float[?, 2] x", {"x:0": 7}, [(7, 2)]),
    "text-and-flag": ("string[n, 1] text, bool flag", {}, [(1, 1), ()]),
}


@pytest.mark.parametrize(("signature", "dims", "shapes"), SHAPES.values(), ids=SHAPES)
def test_shapes(signature, dims, shapes):
    model = model_taking(signature)
    inputs = model.example_inputs(dims)
    assert [array.shape for array in inputs.values()] == shapes
    assert_same(model.example_inputs(dims), inputs)
    assert model.run(inputs)["y"] == 1


def test_values_follow_names():
    model = model_taking(DECODER + ", int64[batch] input_lengths, int64 sr")
    inputs = model.example_inputs({"sequence": 2, "past_length": 3})
    assert inputs["attention_mask"].tolist() == [[1] * 5]
    assert inputs["position_ids"].tolist() == [[3, 4]]
    assert (inputs["input_lengths"].tolist(), inputs["sr"]) == ([2], 16000)


def test_ids_stay_inside_their_table():
    model = load(parse("g (int64[n, 50] ids) => (y) { y = Gather(t, ids) }", t=normal(3, 2)))
    assert set(np.unique(model.example_inputs()["ids"])) == {1, 2}


def test_a_caches_open_width_follows_from_its_attention():
    cache = "float[batch, 2, past_length, kv_cache_dim]"
    text = f"""g (float[batch, sequence, 32] x, {cache} past_key, {cache} past_value) => (y) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            x, x, x, past_key, past_value, last, total)
    }}"""
    model = load(parse(text, domains={"com.microsoft": 1}, last=np.int32([7]), total=np.int32(8)))
    inputs = model.example_inputs()
    assert inputs["past_key"].shape == inputs["past_value"].shape == (1, 2, 0, 16)
    assert model.run(inputs)["y"].shape == (1, 8, 32)


def test_a_file_cannot_ask_for_a_huge_example():
    with pytest.raises(InputError, match="too large"):
        model_taking("float[20000, 20000] x").example_inputs()


def test_containers_are_filled():
    model = model_taking("seq(float[2]) s, map(string, float) m, optional(int64[1]) o")
    inputs = model.example_inputs()
    assert [type(value) for value in inputs.values()] == [list, dict, np.ndarray]
    assert model.run(inputs)["y"] == 1


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"rows": 1}, "unknown dimension 'rows'; the open ones are 'n', 'x:1'"),
        ({"n": -1}, "0 or more"),
        ({"n": 10**30}, "too large"),
    ],
)
def test_bad_dimensions_are_refused(dims, message):
    with pytest.raises(InputError, match=message):
        model_taking("float[n, ?] x").example_inputs(dims)
