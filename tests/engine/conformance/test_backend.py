import numpy as np
import onnx
import pytest
from onnx import helper

from tenserve_engine import InputError, LoadError, backend
from tests.support.arrays import floats, ints
from tests.support.oracle import parse

MODEL = onnx.load_from_string(
    parse("g (float[N] a, float[N] b) => (less, more) { less = Sub(a, b)  more = Add(a, b) }")
)


@pytest.mark.parametrize("inputs", [[floats(5), floats(2)], {"b": floats(2), "a": floats(5)}])
def test_inputs_and_outputs_go_by_position_or_name(inputs):
    outputs = backend.prepare(MODEL).run(inputs)
    assert (outputs[0], outputs["more"], outputs.less) == (3, 7, 3)


def test_counts_the_inputs():
    with pytest.raises(InputError, match=r"the 2 inputs \['a', 'b'\], but got 1"):
        backend.run_model(MODEL, floats(1, 2))


def test_runs_only_on_the_cpu():
    assert backend.supports_device("CPU:0")
    assert not backend.supports_device("CUDA")
    with pytest.raises(LoadError, match="'CUDA'"):
        backend.prepare(MODEL, "CUDA")


def test_compatibility_is_whether_the_model_loads():
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(MODEL, allowed_ops=["Add"])


def test_runs_a_node_with_a_skipped_input():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [ints(1, 5), np.array(3)]).y.tolist() == [1, 3]


def test_runs_a_node_in_an_older_opset():
    node = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert backend.run_node(node, [ints(1, 5)], opset_version=11).y.tolist() == [[1, 5]]
