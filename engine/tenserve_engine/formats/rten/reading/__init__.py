"""From the format's records to a graph that is valid by the ONNX standard."""
