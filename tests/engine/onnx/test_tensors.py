"""Every encoding of a tensor, and data that is not what it claims to be."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tenserve_engine.formats import read_model
from tests.support.oracle import assert_agrees_with_onnxruntime
from tests.support.protos import is_view_of, proto, refusal, returning

NUMERIC = sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING})
LARGE = np.arange(3000, dtype=np.float32)


def weight_of(model):
    [weight] = read_model(model.SerializeToString()).graph.constants
    assert not weight.constant.flags.writeable
    return weight.constant


@pytest.mark.parametrize("code", NUMERIC, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("shape", [(), (0, 2), (1, 7), (3, 5501)], ids=str)
def test_every_element_type_typed_and_raw(code, shape):
    numbers = np.random.default_rng(code).choice([-2, -1, 1, 2, 4], shape)
    array = np.asarray(abs(numbers) if code == TensorProto.FLOAT8E8M0 else numbers)
    array = array.astype(helper.tensor_dtype_to_np_dtype(code))
    for tensor in numpy_helper.from_array(array), helper.make_tensor("w", code, shape, array):
        weight = weight_of(returning(tensor))
        assert (weight.dtype, weight.shape) == (array.dtype, shape)
        assert weight.tolist() == array.tolist()


def test_strings_keep_every_character():
    words = np.array([["", "naïve\0"], ["語", " a "]], object)
    tensor = TensorProto(data_type=8, dims=[2, 2], string_data=[w.encode() for w in words.flat])
    np.testing.assert_array_equal(weight_of(returning(tensor)), words, strict=True)


def test_any_nonzero_byte_is_true():
    tensor = TensorProto(data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\xff")
    assert weight_of(returning(tensor)).view(np.uint8).tolist() == [0, 1, 1]


def in_a_constant_node():
    model = proto("g () => (y) { y = Constant<value = float {0}>() }")
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(LARGE))
    return model


def in_a_subgraph():
    branch = "b () => (z) { z = Identity(w) }"
    model = proto(f"g (bool c) => (y) {{ y = If<then_branch = {branch}>(c) }}")
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(LARGE, "w"))
    return model


def in_a_function():
    model = proto("""g () => (y) { y = f.F() }
        <domain: "f"> F () => (z) { z = Constant<value = float {0}>() }""")
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(LARGE))
    return model


PLACES = {
    "raw": lambda: returning(numpy_helper.from_array(LARGE)),
    "float_data": lambda: returning(TensorProto(data_type=1, dims=[3000], float_data=LARGE)),
    "double_data": lambda: returning(TensorProto(data_type=11, dims=[3000], double_data=LARGE)),
    "constant-node": in_a_constant_node,
    "subgraph": in_a_subgraph,
    "function": in_a_function,
}


@pytest.mark.parametrize("build", PLACES.values(), ids=PLACES.keys())
def test_large_tensors_are_not_copied(build):
    data = build().SerializeToString()
    graph = read_model(data).graph
    graphs = [graph, *(g for node in graph.nodes for g in node.subgraphs.values())]
    [weight] = [value.constant for g in graphs for value in g.constants]
    np.testing.assert_array_equal(weight, LARGE)
    assert is_view_of(weight, data)


def test_packed_data_may_come_in_several_blocks():
    def block(tag, payload):  # For sizes that take two bytes.
        return bytes([tag, len(payload) & 127 | 128, len(payload) >> 7]) + payload

    model = returning(TensorProto())
    del model.graph.initializer[:]
    tensor = TensorProto(name="w", data_type=1, dims=[3000]).SerializeToString()
    tensor += b"".join(block(0x22, half.tobytes()) for half in np.split(LARGE, 2))
    data = model.SerializeToString() + block(0x3A, block(0x2A, tensor))
    np.testing.assert_array_equal(read_model(data).graph.constants[0].constant, LARGE)


def test_a_mutable_buffer_is_copied():
    data = bytearray(PLACES["raw"]().SerializeToString())
    graphs = [read_model(data).graph, read_model(memoryview(data)).graph]
    data[:] = bytes(len(data))
    for graph in graphs:
        np.testing.assert_array_equal(graph.constants[0].constant, LARGE)


def sparse(indices, shape=(2, 3)):
    values = numpy_helper.from_array(np.float32([5, 7]))
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_tensors_become_dense(indices):
    constant = proto("g () => (y) { y = Constant() }")
    constant.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse(indices)))
    for model in returning(sparse(indices)), constant:
        assert weight_of(model).tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    "value",
    [
        "value = int32[2] {1, 2}",
        "value_float = 0.1",
        "value_floats = [0.1, 2.0]",
        "value_int = -3",
        "value_ints = [4611686018427387905]",
        'value_string = "a"',
        'value_strings = ["a", "bc"]',
    ],
)
def test_every_form_of_constant(value):
    model = proto(f"g () => (y) {{ c = Constant<{value}>() y = Identity(c) }}")
    assert_agrees_with_onnxruntime(model.SerializeToString(), {})


BAD_TENSORS = {
    "short": ({"dims": [3], "raw_data": bytes(8)}, "float32[3] needs 12 bytes, but there are 8"),
    "long": ({"dims": [1], "float_data": [1, 2]}, "does not fit its shape"),
    "long-and-mapped": ({"dims": [9], "float_data": LARGE}, "does not fit its shape"),
    "no-data": ({"dims": [2**40, 2**40]}, "does not fit its shape"),
    "empty-but-vast": ({"dims": [0, 2**62, 2**62]}, "is too large"),
    "negative": ({"dims": [-1], "float_data": [1]}, "negative dimension"),
    "rank": ({"dims": [1] * 65, "float_data": [1]}, "the limit is 64"),
    "two-fields": ({"float_data": [1], "raw_data": bytes(4)}, "both raw_data and float_data"),
    "wrong-field": ({"int32_data": [1]}, "cannot be stored in int32_data"),
    "wrong-mapped-field": (
        {"data_type": 6, "dims": [3000], "float_data": LARGE},
        "int32 elements cannot be stored in float_data",
    ),
    "raw-strings": ({"data_type": 8, "raw_data": bytes(8)}, "cannot be stored in raw_data"),
    "few-strings": ({"data_type": 8, "dims": [2], "string_data": [b"a"]}, "1 strings for [2]"),
    "not-utf8": ({"data_type": 8, "string_data": [b"\xff"]}, "not UTF-8"),
    "overflow": ({"data_type": 2, "int32_data": [300]}, "300, which does not fit in uint8"),
    "element-type": ({"data_type": 99}, "99 is not the number of an element type"),
    "segment": ({"segment": {"begin": 0, "end": 1}, "float_data": [1]}, "segments"),
}


@pytest.mark.parametrize(("fields", "cause"), BAD_TENSORS.values(), ids=BAD_TENSORS.keys())
def test_bad_tensors_are_refused_by_name(fields, cause):
    message = refusal(returning(TensorProto(**{"data_type": 1, **fields})))
    assert "weight 'w'" in message and cause in message


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (sparse([1, 6]), "outside its shape"),
        (sparse([-1, 2]), "outside its shape"),
        (sparse([[0, 3], [1, 0]]), "outside its shape"),
        (sparse([1]), "indices do not fit"),
        (sparse([1.0, 2.0]), "indices do not fit"),
        (sparse([1, 2], [2**40]), "may expand to 1 GiB"),
    ],
    ids=range(6),
)
def test_bad_sparse_tensors_are_refused(tensor, cause):
    assert cause in refusal(returning(tensor))
