"""What cases are made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper


@dataclass
class Case:
    model: onnx.ModelProto | bytes
    inputs: dict | list[dict]
    """One request, or several."""
    by_hand: Callable[..., dict]
    """Plain numpy from the inputs, by keyword, to the outputs, by name."""
    files: dict[str, bytes] = field(default_factory=dict)
    """External data, by relative path."""

    @property
    def requests(self):
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]

    @property
    def data(self):
        """The contents of the model's file."""
        return self.model if isinstance(self.model, bytes) else self.model.SerializeToString()

    def write(self, folder):
        """Save the model as `model.onnx`, with its external data, and return its path."""
        for relative, content in {"model.onnx": self.data, **self.files}.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(content)
        return folder / "model.onnx"


def parse(text, opset=17, ir=8, **weights):
    """Build a model from ONNX text; keyword arrays become raw_data initializers."""
    imports = f'"" : {opset}' + (', "com.microsoft" : 1' if "com.microsoft" in text else "")
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def normal(rng, *shape):
    return f32(rng.standard_normal(shape).round(2))


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
