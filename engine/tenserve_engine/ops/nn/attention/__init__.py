"""Attention, and the operators that transformers use beside it."""
