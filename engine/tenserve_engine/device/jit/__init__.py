"""The kernels' source, which is imported, and numba with it, only when the cache lacks their code.

Loops over tasks and blocks are ordinary numba. Vector loops are `@traced`: see `tracing`.
Nothing here checks bounds or raises, so planning must validate all that it passes in.
A `range` steps by `max(step, 1)` so that the compiler can see that it does not raise.
"""
