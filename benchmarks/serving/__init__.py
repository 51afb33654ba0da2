"""Benchmarks of the whole server, over loopback."""
