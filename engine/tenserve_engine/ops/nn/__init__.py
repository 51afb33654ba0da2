"""Operators of neural networks and signal processing."""
