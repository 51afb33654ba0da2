"""What kernels run on: the CPU target, the linker, the thread pool, workspaces and tapes."""
