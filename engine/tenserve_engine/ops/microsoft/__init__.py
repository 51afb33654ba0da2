"""Operators that ONNX Runtime defines, which its optimizers and quantizers write into files."""
