"""Compiled alternatives to the operators that take the time. Start at `selection`."""
