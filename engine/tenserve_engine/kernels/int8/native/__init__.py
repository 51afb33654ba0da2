"""The compiled halves of the 8-bit kernels."""
