"""The CPU that kernels are compiled for, and the register tile that suits it."""

import os

from llvmlite import binding as llvm

# numba's own variables, so that it and the engine agree.
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
TRIPLE: str = llvm.get_process_triple()


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


def _tile() -> tuple[int, int, int]:
    """The sums, one row of weights and a broadcast input must all fit in the registers."""
    if has("avx512bw"):
        return 16, 6, 4
    if has("avx"):
        return 8, 6 if has("fma") else 4, 2
    if TRIPLE.startswith(("aarch64", "arm64")):
        return 4, 6, 4
    return 4, 4, 2


LANES, TILE_ROWS, TILE_VECTORS = _tile()
PANEL = LANES * TILE_VECTORS
"""The columns of a tile, and of each panel of packed weights."""
STREAMED_PANELS = {1: 4, 2: 3, 3: 2}
"""How many panels a product of so few rows reads side by side."""
