"""Exact 8-bit integer products, and the quantization that feeds them."""

from tenserve_engine.kernels.int8 import plan  # noqa: F401 (they declare kernels)
