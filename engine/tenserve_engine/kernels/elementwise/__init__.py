"""Elementwise formulas, strided copies and concatenation."""
