"""Softmax, LayerNorm and RMSNorm."""
