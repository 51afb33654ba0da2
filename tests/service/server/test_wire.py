import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenserve.errors import InvalidRequest
from tenserve.wire.arrays import read_array
from tenserve.wire.datatypes import dtype_of
from tenserve.wire.documents import read_json
from tenserve.wire.messages import PredictRequest
from tenserve.wire.writing import write_json


def read(text, datatype, max_depth=64):
    request = read_json(f'{{"inputs": {{"x": {text}}}}}'.encode(), PredictRequest, max_depth)
    return read_array("x", bytes(request.inputs["x"]), dtype_of(datatype))


@pytest.mark.parametrize(
    ("text", "datatype", "expected"),
    [
        ("[1, 2.5, -3e2]", "FP32", [1, 2.5, -300]),
        ("[ [1 ,2],\r\n\t[3, 4] ]", "INT8", [[1, 2], [3, 4]]),
        ("[[[1], [2]]]", "UINT8", [[[1], [2]]]),
        ("7", "INT64", 7),
        ("[]", "FP32", []),
        ("[[ ], []]", "FP32", [[], []]),
        ("[2.0, 1e3, -0.0]", "INT64", [2, 1000, 0]),
        ("[9007199254740993.0]", "INT64", [2**53 + 1]),
        ("[-9223372036854775808, 9223372036854775807]", "INT64", [-(2**63), 2**63 - 1]),
        ("[18446744073709551615]", "UINT64", [2**64 - 1]),
        ("[100000000000000000000]", "FP64", [1e20]),
        ("[NaN, Infinity, -Infinity, 1]", "FP32", [np.nan, np.inf, -np.inf, 1]),
        ("[[NaN], [1.5]]", "BF16", [[np.nan], [1.5]]),
        ("[-3.4028235e38, 1e-60]", "FP32", [np.finfo(np.float32).min, 0]),
        ("[-8, 7]", "INT4", [-8, 7]),
        ("[[true], [false]]", "BOOL", [[True], [False]]),
        (r'[["NaN", "[,\""], ["é", ""]]', "BYTES", [["NaN", '[,"'], ["é", ""]]),
    ],
)
def test_reads(text, datatype, expected):
    actual, wanted = read(text, datatype), np.array(expected, dtype_of(datatype))
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    assert str(actual.tolist()) == str(wanted.tolist())


@pytest.mark.parametrize(
    ("text", "datatype", "complaint"),
    [
        ("[1, null]", "FP32", "must hold numbers, but got null"),
        ('[1, "1.5"]', "FP32", 'but got text, "1.5"'),
        ('[NaN, "NaN"]', "FP32", 'but got text, "NaN"'),
        ("[true]", "FP32", "but got true"),
        ("[{}]", "FP32", "but got {}"),
        ('{"data": [1]}', "FP32", "but got an object"),
        ("[2000.7]", "INT64", "a fraction, 2000.7"),
        ("[2.00000000000000000001]", "INT64", "a fraction"),
        ("[NaN]", "INT64", "must hold integers, but got NaN"),
        ("[128]", "INT8", "cannot hold 128"),
        ("[8]", "INT4", "cannot hold 8"),
        ("[-1]", "UINT64", "cannot hold -1"),
        ("[9223372036854775808]", "INT64", "cannot hold 9223372036854775808"),
        ("[1e999999999]", "INT64", "cannot hold"),
        ("[1e99999999999999999999]", "FP64", "no type can hold"),
        ("[1e39]", "FP32", "cannot hold 1e+39"),
        ("[NaN, 1e39]", "BF16", "cannot hold 1e+39"),
        ("[70000]", "FP16", "cannot hold 70000"),
        ("[1e999]", "FP64", "cannot hold"),
        ("[Infinity, 1e999]", "FP64", "cannot hold"),
        ("[NaN, true]", "FP64", "but got true"),
        ("[2.0, 2.05]", "INT64", "a fraction, 2.05"),
        ("[2.0e-1]", "INT64", "a fraction, 0.2"),
        ("[1]", "BOOL", "must hold true or false, but got 1"),
        ("[1]", "BYTES", "must hold strings, but got 1"),
        ("[[1, 2], [3]]", "FP32", "ragged"),
        ("[[1, 2, 3], [4], [5, 6]]", "FP32", "ragged"),
        ("[[1], []]", "FP32", "ragged"),
        ("[1, [2]]", "FP32", "ragged"),
        ('[["a"], "b"]', "BYTES", "ragged"),
        ("[" * 40 + "]" * 40, "FP32", "40 dimensions"),
        ("[" * 100_000 + "]" * 100_000, "FP32", "more than 64 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_refuses(text, datatype, complaint):
    with pytest.raises(InvalidRequest) as refusal:
        read(text, datatype)
    assert complaint in str(refusal.value)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.recursive(st.integers(0, 9), lambda inner: st.lists(inner, max_size=3), max_leaves=12))
def test_nesting_is_read_as_numpy_reads_it(nested):
    try:
        expected = np.array(nested, np.int64)
    except ValueError:
        with pytest.raises(InvalidRequest, match="ragged"):
            read(json.dumps(nested), "INT64")
    else:
        np.testing.assert_array_equal(read(json.dumps(nested), "INT64"), expected, strict=True)


def test_brackets_in_strings_are_not_depth():
    strings = ["[" * 20, '\\"{' * 20, "\\"]
    assert read(json.dumps(strings), "BYTES", max_depth=4).tolist() == strings


@pytest.mark.parametrize("shape", [(200_000,), (2, 100_000), (50_000, 2, 2)])
def test_large_arrays_survive_being_sliced(shape):
    array = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    array.flat[[5, -5]] = np.nan, -np.inf
    text = write_json(array, large=True)
    assert text == write_json(array)
    np.testing.assert_array_equal(read(text.decode(), "FP32"), array, strict=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32([0.1, np.nan, -np.inf]), "[0.1,NaN,-Infinity]"),
        (np.array(np.inf), "Infinity"),
        (np.array(3), "3"),
        (np.arange(4).reshape(2, 2).T, "[[0,2],[1,3]]"),
        (np.array([1.5, np.nan], ml_dtypes.bfloat16), "[1.5,NaN]"),
        (np.array([-8], ml_dtypes.int4), "[-8]"),
        (np.array(["null", "%b"], object), '["null","%b"]'),
        ([{1: float("nan")}, None], '[{"1":NaN},null]'),
        (np.empty((2, 0)), "[[],[]]"),
    ],
)
def test_writes(value, text):
    assert write_json(value).decode() == text
