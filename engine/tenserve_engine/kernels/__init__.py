"""Compiled alternatives to the operators that take the time, in a package for each family.

In a family, `job.py` declares routines, jobs and scratch; `native` implements the routines; and
the other modules plan calls to them. Only the compiler imports `native`, which imports numba.
"""
