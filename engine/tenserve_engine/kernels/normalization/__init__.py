"""Softmax, LayerNorm and RMSNorm."""

from tenserve_engine.kernels.normalization import plan  # noqa: F401 (they declare kernels)
