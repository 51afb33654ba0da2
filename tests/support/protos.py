"""ONNX messages to edit before loading them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tenserve_engine import LoadError, load
from tests.support.oracle import parse


def proto(text, opset=17, domains=None, **weights):
    return onnx.load_from_string(parse(text, opset, domains, **weights))


def returning(tensor):
    """A model whose output `y` is this dense or sparse tensor, which is its weight `w`."""
    sparse = not isinstance(tensor, TensorProto)
    (tensor.values if sparse else tensor).name = "w"
    graph = helper.make_graph(
        [helper.make_node("Identity", ["w"], ["y"])],
        "g",
        [],
        [helper.make_empty_tensor_value_info("y")],
        **{"sparse_initializer" if sparse else "initializer": [tensor]},
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def external_tensor(shape, **entries):
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def is_view_of(array, buffer):
    return np.shares_memory(array, np.frombuffer(buffer, np.uint8))


def refusal(model, **keywords):
    """The message with which the model is refused, which must be one printable line."""
    with pytest.raises(LoadError) as caught:
        load(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, **keywords)
    message = str(caught.value)
    assert message.isprintable() and len(message) < 2000
    return message
