"""Operators on text, which is held as object arrays of `str`."""
