"""What the JSON readers say of requests that they cannot take, and what that costs them."""

import tracemalloc

import pytest

from tenserve.errors import InvalidRequest
from tenserve.wire.documents import read_json
from tenserve.wire.messages import InferRequest, PredictRequest
from tenserve.wire.shapes import checked_shape, read_shape


def shape_of(text):
    body = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": %b}]}' % text
    return read_shape("x", read_json(body, InferRequest).inputs[0].shape)


@pytest.mark.parametrize(
    ("text", "shape"), [(b"[]", ()), (b"[ 2,\n3.0 ]", (2, 3)), (b"[1%b]" % (b",1" * 31), (1,) * 32)]
)
def test_a_shape_is_read(text, shape):
    assert shape_of(text) == checked_shape("x", list(shape)) == shape


@pytest.mark.parametrize("text", [b"3", b"null", b"[NaN]", b"[[1]]", b"[2147483648]", b'["\xff"]'])
def test_a_bad_shape_names_its_input(text):
    with pytest.raises(InvalidRequest, match="the shape of input 'x'"):
        shape_of(text)


def test_a_huge_shape_is_refused_before_it_becomes_a_list():
    text = b"[999%b]" % (b",999" * 250_000)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="'x' has 250001 dimensions"):
            shape_of(text)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (rb'"a\ud83d"', r"\ud83d (byte 9) is half"),
        (rb'"\ud83d\ude00\uDE00 and more"', r"\uDE00 (byte 20) is half"),
        (rb'"\\ud83d \ud83d\ude00" oops', "malformed"),
    ],
)
def test_half_of_a_surrogate_pair_is_named(text, words):
    with pytest.raises(InvalidRequest) as refusal:
        read_json(b'{"id": %b}' % text, PredictRequest)
    assert words in str(refusal.value)
