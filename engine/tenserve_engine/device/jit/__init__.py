"""The compiler, and the language that the compiled halves of kernels are written in.

This package is imported, and numba with it, only when some machine code is missing.

Loops over tasks and blocks are ordinary numba. Vector loops are `@traced`: see `tracing`.
Compiled code never checks bounds or raises, so planning must validate all that it passes in.
A `range` steps by `max(step, 1)` so that the compiler can see that it does not raise.
"""
