"""Operators that decode, resample and select from images."""
