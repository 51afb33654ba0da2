"""This engine beside ONNX Runtime, in one run on one machine."""

import os

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
