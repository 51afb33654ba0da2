"""The table of integer microkernels, and the choice of one for this CPU.

All read the same packed weights and give the same int32 sums. They differ in the instructions that
multiply four bytes by four bytes, and in the register tile that suits those.
"""

from enum import Enum, auto
from typing import NamedTuple

from tenserve_engine.device.target import TARGET


class Method(Enum):
    """A way to multiply uint8 activations by int8 weights."""

    UNSIGNED_DOT = auto()
    """One instruction on VNNI. Elsewhere, both operands are widened to int16."""
    SIGNED_DOT = auto()
    """One instruction on Arm, once 128 is taken from the activations."""
    SATURATING = auto()
    """`vpmaddubsw`, whose int16 sums overflow if a lane's activations add up to too much."""
    SIGN_MOVED = auto()
    """`vpmaddubsw` after an XOR, which gives each weight's sign to a centered activation.

    Neither factor is then above 128 in magnitude, so nothing overflows.
    """


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` by `vectors` of `lanes` each."""

    method: Method
    lanes: int
    rows: int
    vectors: int
    words: int = 1
    """The successive words whose products are summed in int16, before those are widened."""


class Microkernel(NamedTuple):
    name: str
    feature: str | None
    """What the CPU must have."""
    exact: Tile
    saturating: tuple[Tile, ...] = ()
    """Faster tiles, of one word and of two, for a block in which few sums could overflow.

    Those sums are listed beforehand and mended afterwards, so the result is exact all the same.
    """

    def routine(self, is_channelwise: bool) -> str:
        """The name of its compiled function, for full or for depthwise products."""
        kind = "channelwise" if is_channelwise else "multiply"
        return f"kernels.int8.native.tile.{kind}_{self.name}"


MICROKERNELS = (
    Microkernel("avx512_vnni", "avx512vnni", Tile(Method.UNSIGNED_DOT, 16, 6, 4)),
    Microkernel(
        "avx512",
        "avx512bw",
        Tile(Method.SIGN_MOVED, 16, 6, 2),
        (Tile(Method.SATURATING, 16, 6, 2), Tile(Method.SATURATING, 16, 6, 2, words=2)),
    ),
    Microkernel("avx_vnni", "avxvnni", Tile(Method.UNSIGNED_DOT, 8, 6, 2)),
    Microkernel(
        "avx2",
        "avx2",
        Tile(Method.SIGN_MOVED, 8, 4, 2),
        (Tile(Method.SATURATING, 8, 3, 2), Tile(Method.SATURATING, 8, 3, 2, words=2)),
    ),
    Microkernel("neon_dot", "dotprod", Tile(Method.SIGNED_DOT, 4, 4, 4)),
    Microkernel("portable", None, Tile(Method.UNSIGNED_DOT, 4, 4, 2)),
)
"""Fastest first."""

_BEST = next(m for m in MICROKERNELS if m.feature is None or TARGET.has(m.feature))
CANDIDATES = tuple(dict.fromkeys([_BEST, MICROKERNELS[-1]]))
"""The target's own microkernel, and the one to fall back on should that fail its check."""
