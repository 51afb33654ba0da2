"""Elementwise formulas, strided copies and concatenation."""

from tenserve_engine.kernels.elementwise import concat, plan  # noqa: F401 (they declare kernels)
