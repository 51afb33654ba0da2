"""Convolution and pooling over channels-last images."""

from tenserve_engine.kernels.conv import plan, pooling  # noqa: F401 (they declare kernels)
