"""Mapped files and the disk cache."""
