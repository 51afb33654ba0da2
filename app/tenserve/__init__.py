"""Serve ONNX and RTen models over HTTP."""
