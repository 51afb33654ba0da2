"""Products with weights of 2, 4 or 8 bits that are quantized in blocks (`MatMulNBits`)."""

from tenserve_engine.kernels.nbits import plan  # noqa: F401 (they declare kernels)
