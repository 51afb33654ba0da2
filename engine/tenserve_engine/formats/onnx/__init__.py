"""Reads `.onnx` files, leaving their weights where they are."""
