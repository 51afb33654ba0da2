"""Elementwise formulas, strided copies, concatenation and padding."""

from tenserve_engine.kernels.elementwise import concat, pad, plan  # noqa: F401 (they declare kernels)
