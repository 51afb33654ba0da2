"""Intermediate values, profiles and NaN traces on a real transformer."""

import numpy as np
import onnx
import pytest

from tenserve_engine import RunOptions, load
from tests.support.oracle import assert_same, run_onnxruntime
from tests.support.zoo import ZOO_MODELS, model_folder

LAYER = "/encoder/layer.2"
FUSED_AWAY = [
    "/embeddings/LayerNorm/ReduceMean_output_0",
    f"{LAYER}/attention/self/query/MatMul_output_0",
    f"{LAYER}/attention/self/Transpose_output_0",
    f"{LAYER}/attention/self/MatMul_output_0",
    f"{LAYER}/attention/self/Softmax_output_0",
    f"{LAYER}/intermediate/intermediate_act_fn/Erf_output_0",
    f"{LAYER}/output/Add_output_0",
    f"{LAYER}/output/LayerNorm/Sqrt_output_0",
]


@pytest.fixture(scope="module")
def folder():
    return model_folder("minilm-fp32")


@pytest.fixture(scope="module")
def model(folder):
    return load(folder / "model.onnx", kernels=False)


@pytest.fixture(scope="module")
def inputs(model):
    return model.example_inputs({"batch_size": 2, "sequence_length": 9})


def test_intermediate_values_match_onnxruntime_in_both_formats(folder, model, inputs, tmp_path):
    proto = onnx.load(folder / "model.onnx")
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, FUSED_AWAY))
    expected = run_onnxruntime(proto.SerializeToString(), inputs)
    model.save(tmp_path / "minilm.rten")
    for twin in (model, load(tmp_path / "minilm.rten", kernels=False)):
        assert_same(twin.run(inputs, outputs=list(expected)), expected, atol=1e-4)


def test_asking_for_intermediate_values_leaves_ordinary_runs_fused(model, inputs):
    def steps():
        profile = model.run(inputs, options=RunOptions(profile=True)).profile
        return [(step.op_type, step.node_ids) for step in profile]

    model.run(inputs)  # The first run of a shape also works out its shape arithmetic.
    before = steps()
    model.run(inputs, outputs=FUSED_AWAY)
    assert steps() == before
    assert len(before) < len(model.nodes.find(kind="operator")) / 2


def test_a_profile_covers_every_product(model, inputs):
    assert model.run(inputs).profile is None
    profile = model.run(inputs, options=RunOptions(profile=True)).profile
    timed = {node_id for step in profile for node_id in step.node_ids}
    assert timed >= {node.id for node in model.nodes.find(op="MatMul")}
    assert all(step.seconds > 0 for step in profile)


def test_a_planted_nan_is_traced_to_its_node(model, inputs):
    options = RunOptions(trace_nan=True)
    assert model.run(inputs, options=options).first_nan is None
    negative_variance = {f"{LAYER}/output/LayerNorm/Add_output_0": np.full((2, 9, 1), -1, "f")}
    origin = model.run(inputs | negative_variance, options=options).first_nan
    assert (origin.name, origin.kind) == (f"{LAYER}/output/LayerNorm/Sqrt", "nan")
    assert model.nodes[origin.node_id].name == origin.name


@pytest.mark.parametrize("name", ZOO_MODELS)
def test_example_inputs_run(name):
    model = load(model_folder(name) / "model.onnx", kernels=False)
    result = model.run(model.example_inputs())
    assert list(result) == [spec.name for spec in model.outputs]
    floats = [v for v in result.values() if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
    assert all(np.isfinite(array).all() for array in floats)
