"""The instruction set that kernels are compiled for, and the register tile that suits it.

Machine code is keyed by instruction set, not by CPU model, so code compiled on one machine runs
on every other with the same set. A process has one target, as numba does.
"""

import ctypes
import os
import sys
from collections.abc import Set
from dataclasses import dataclass

from llvmlite import binding as llvm

TRIPLE: str = llvm.get_process_triple()
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class Target:
    """An instruction set. Its tile's sums, a row of weights and one input fit in the registers."""

    name: str
    cpu: str
    """LLVM's name for a generic CPU with no more than `features`."""
    features: frozenset[str]
    lanes: int
    """The float32 elements in a vector."""
    tile_rows: int
    tile_vectors: int

    @property
    def panel(self) -> int:
        """The columns of a tile, and of each panel of packed weights."""
        return self.lanes * self.tile_vectors

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in sorted(self.features))

    def has(self, feature: str) -> bool:
        return feature in self.features


_SSE2 = frozenset({"sse2"})
_AVX = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx"}
_AVX2 = _AVX | {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

X86_TARGETS = (
    Target("avx512-vnni", "x86-64-v4", _AVX512 | {"avx512vnni"}, 16, 6, 4),
    Target("avx512", "x86-64-v4", _AVX512, 16, 6, 4),
    Target("avx2-vnni", "x86-64-v3", _AVX2 | {"avxvnni"}, 8, 6, 2),
    Target("avx2", "x86-64-v3", _AVX2, 8, 6, 2),
    Target("avx", "x86-64-v2", _AVX, 8, 4, 2),
    Target("sse2", "x86-64", _SSE2, 4, 4, 2),
)
ARM_TARGETS = (
    Target("neon-dot", "generic", frozenset({"neon", "dotprod"}), 4, 6, 4),
    Target("neon", "generic", frozenset({"neon"}), 4, 6, 4),
)
_PORTABLE = Target("portable", "generic", frozenset(), 4, 4, 2)


def targets_of(triple: str) -> tuple[Target, ...]:
    """The instruction sets of an architecture, fastest first. Every CPU has the last."""
    if triple.startswith("x86_64"):
        return X86_TARGETS
    return ARM_TARGETS if triple.startswith(("aarch64", "arm64")) else (_PORTABLE,)


def best_target(triple: str, features: Set[str]) -> Target:
    """The fastest instruction set that a CPU with these features can run."""
    *others, baseline = targets_of(triple)
    return next((t for t in others if t.features <= features | baseline.features), baseline)


def _host_features() -> set[str]:
    """The features of this CPU. numba's variables override them, so that it and we agree."""
    if "NUMBA_CPU_FEATURES" in os.environ:
        return {flag[1:] for flag in os.environ["NUMBA_CPU_FEATURES"].split(",") if flag[:1] == "+"}
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        return set()
    if sys.platform == "darwin" and TRIPLE.startswith("arm64"):
        return {"dotprod"}  # All Apple silicon has it, but LLVM does not always list it there.
    if sys.platform == "linux" and TRIPLE.startswith("aarch64"):
        # LLVM never lists dot products there, so ask the kernel.
        return {"dotprod"} if ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP else set()
    return {feature for feature, present in llvm.get_host_cpu_features().items() if present}


TARGET = best_target(TRIPLE, _host_features())
LANES, PANEL = TARGET.lanes, TARGET.panel
TILE_ROWS, TILE_VECTORS = TARGET.tile_rows, TARGET.tile_vectors
CACHE_LINE = 16
"""The 4-byte elements in a line of the CPU's cache."""
