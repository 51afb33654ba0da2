"""Operators on plain tensors: elementwise maths, reductions, layout, indexing and products."""
