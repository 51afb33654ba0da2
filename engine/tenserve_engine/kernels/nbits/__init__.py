"""Products with narrow weights: 2, 4 or 8 bits in blocks (`MatMulNBits`), or 16-bit floats."""

from tenserve_engine.kernels.nbits import floats, halves, integers, lookup  # noqa: F401 (they declare kernels)
