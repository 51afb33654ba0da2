"""Exact 8-bit integer products, and the operators that keep activations in 8 bits between them."""

from tenserve_engine.kernels.int8 import (  # noqa: F401 (they declare kernels)
    conversions,
    convolution,
    dense,
    pooling,
)
