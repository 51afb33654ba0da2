"""Float32 matrix products, and the register tile that the other families build on."""

from tenserve_engine.kernels.gemm import batched, dense  # noqa: F401 (they declare kernels)
