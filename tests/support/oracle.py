"""Small models, and ONNX Runtime's answers for them."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tenserve_engine import load

MODES = {
    "plain": {"optimize": False, "kernels": False},
    "optimized": {"optimize": True, "kernels": False},
    "compiled": {"optimize": True, "kernels": True},
}


in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def parse(text, opset=17, domains=None, **weights):
    """A model from ONNX's text syntax; keyword arrays become its initializers."""
    imports = ", ".join(f'"{d}" : {v}' for d, v in {"": opset, **(domains or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    tensors = (numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    model.graph.initializer.extend(tensors)
    return model.SerializeToString()


@dataclass
class Case:
    """A model of one node. Inputs at the positions in `constants` are weights; None is skipped."""

    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    domain: str = ""
    outputs: int = 1
    constants: tuple = ()

    @property
    def feeds(self):
        given = enumerate(self.inputs)
        return {f"x{i}": x for i, x in given if x is not None and i not in self.constants}

    @property
    def model(self):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = helper.make_node(self.op_type, names, results, domain=self.domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        weights = [numpy_helper.from_array(self.inputs[i], names[i]) for i in self.constants]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        graph = helper.make_graph([node], "case", inputs, outputs, weights)
        opsets = [helper.make_opsetid(d, v) for d, v in {"": 21, self.domain: self.opset}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def case(op_type, inputs, opset=21, outputs=1, domain="", constants=(), **attributes):
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    given = {name: value for name, value in attributes.items() if value is not None}
    weights = tuple(i for i in constants if i < len(inputs) and inputs[i] is not None)
    return Case(op_type, inputs, given, opset, domain, outputs, weights)


microsoft = partial(case, opset=1, domain="com.microsoft")


def onnxruntime_session(model, fuses=False):
    """`fuses` is for uint8 times int8 in a quantized file, which only a rewrite makes exact."""
    options = onnxruntime.SessionOptions()
    level = "ORT_ENABLE_EXTENDED" if fuses else "ORT_DISABLE_ALL"
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Otherwise its 8-bit products saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_onnxruntime(model, feeds, fuses=False):
    session = onnxruntime_session(model, fuses)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(feeds)), strict=True))


def assert_same(actual, expected, *, rtol=1e-4, atol=1e-5, label=""):
    """Types and shapes exactly, floats within the tolerance, through any lists and dicts."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), label
        for key, item in expected.items():
            assert_same(actual[key], item, rtol=rtol, atol=atol, label=f"{label}/{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list), label
        for index, (got, item) in enumerate(zip(actual, expected, strict=True)):
            assert_same(got, item, rtol=rtol, atol=atol, label=f"{label}/{index}")
    elif expected is None:
        assert actual is None, label
    else:
        got, want = np.asarray(actual), np.asarray(expected)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (label, got.dtype, got.shape)
        if "float" in want.dtype.name:
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=label)
        else:
            np.testing.assert_array_equal(got, want, err_msg=label)


def assert_agrees_with_onnxruntime(model, feeds, **tolerance):
    """In every mode, twice, since the second run of a shape reuses the first one's plan."""
    expected = run_onnxruntime(model, feeds)
    for mode, keywords in MODES.items():
        loaded = load(model, **keywords)
        for _ in range(2):
            assert_same(loaded.run(feeds), expected, label=mode, **tolerance)
