"""Exact 8-bit integer products, and the quantization that feeds them."""
