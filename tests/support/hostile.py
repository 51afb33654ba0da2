"""A model whose names and metadata hold HTML, terminal escapes, markup and shell syntax."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

HTML = "<img src=x onerror=\"document.title='owned'\">"
HOSTILE = f"{HTML}[bold]\x1b[31m\x9b2J$(exit 1)"
INPUT, OUTPUT, NODE = (f"{role} {HOSTILE}" for role in ("input", "output", "node"))


def hostile_model():
    """Takes the square root of negative numbers, so its example inputs give NaN."""
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [HOSTILE, 2])]
        for name in (INPUT, OUTPUT)
    ]
    nodes = [
        helper.make_node("Sub", [INPUT, HOSTILE], ["negative"]),
        helper.make_node("Sqrt", ["negative"], [OUTPUT], name=NODE),
    ]
    weight = numpy_helper.from_array(np.float32([5, 5]), HOSTILE)
    model = helper.make_model(
        helper.make_graph(nodes, HOSTILE, *ends, [weight]),
        opset_imports=[helper.make_opsetid("", 21)],
        producer_name=HOSTILE,
        doc_string=HOSTILE,
    )
    helper.set_model_props(model, {HOSTILE: HOSTILE})
    return model.SerializeToString()
