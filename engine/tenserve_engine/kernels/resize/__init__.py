"""Image resizing."""

from tenserve_engine.kernels.resize import plan  # noqa: F401 (they declare kernels)
