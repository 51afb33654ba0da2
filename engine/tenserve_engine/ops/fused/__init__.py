"""Operators that only fusion creates. As everywhere, numpy defines them."""
