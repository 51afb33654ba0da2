"""The `ai.onnx.ml` domain: classical machine learning, as its converters write it."""
