"""ONNX Runtime in Triton's Python backend. The wheel lacks Triton's own ONNX backend."""

import os

import numpy as np
import triton_python_backend_utils as triton

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class TritonPythonModel:
    def initialize(self, _):
        self.session = onnxruntime.InferenceSession(
            os.environ["MODEL"], providers=["CPUExecutionProvider"]
        )
        self.inputs = [value.name for value in self.session.get_inputs()]
        self.outputs = [value.name for value in self.session.get_outputs()]

    def execute(self, requests):
        parts = {
            name: [triton.get_input_tensor_by_name(r, name).as_numpy() for r in requests]
            for name in self.inputs
        }
        results = self.session.run(None, {name: np.concatenate(x) for name, x in parts.items()})
        responses, end = [], 0
        for part in parts[self.inputs[0]]:
            start, end = end, end + len(part)
            named = zip(self.outputs, results, strict=True)
            tensors = [triton.Tensor(name, y[start:end]) for name, y in named]
            responses.append(triton.InferenceResponse(tensors))
        return responses
