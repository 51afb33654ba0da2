"""The jobs and routines of products and look-ups with narrow weights."""

from dataclasses import dataclass

import numpy as np

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.device.target import LANES
from tenserve_engine.ir.dtypes import FLOAT32, INT64, UINT8
from tenserve_engine.kernels.elementwise.job import REGISTERS


@dataclass(frozen=True, kw_only=True)
class BlockProductJob(Job):
    """Rows times a narrow weight, which is expanded to float32 some blocks of depth at a time."""

    rows: int
    row_stride: int
    depth: int
    columns: int
    block_size: int
    blocks: int
    block_lines: int
    """The 32-bit words that a column has for each block."""
    blocks_at_once: int
    streams: int
    """Whether the rows are so few that weights are multiplied while still in registers."""
    task_rows: int
    task_panels: int
    low: float
    high: float
    expanded: Region
    """The blocks in use, of one panel, as float32."""
    table: Region
    registers: Region = REGISTERS


BLOCK_PRODUCTS = {
    name: Routine(
        f"kernels.nbits.native.floats.{name}",
        BlockProductJob,
        x=FLOAT32,
        panels=np.dtype(np.uint32),
        bias=optional(FLOAT32),
        residual=optional(FLOAT32),
        activation=optional(FLOAT32),
        out=FLOAT32,
    )
    for name in ("uint2", "uint4", "uint8", "float16", "bfloat16")
}


GROUP = 32
"""The number of successive inputs of a row that share a scale when they are rounded to int8."""
GROUP_WORDS = GROUP // 4 + 2
"""A quantized group, in 32-bit words: its levels, its scale, and its scaled sum."""
STRIP = LANES * (1 if LANES == 8 else 2)
"""The columns whose weights for one group fit in the registers. AVX2 has half as many of those."""


@dataclass(frozen=True, kw_only=True)
class GroupQuantizationJob(Job):
    """Rounds rows to int8, a group at a time. A task is a range of rows."""

    rows: int
    row_stride: int
    groups: int
    bits: int
    """The weights' width, which sets the order of a group's levels."""
    zero_point: float
    """The weights' zero point, or 1 if each block has its own. It scales a group's sum."""
    task_rows: int


QUANTIZE_GROUPS = Routine(
    "kernels.nbits.native.integers.quantize_groups", GroupQuantizationJob, x=FLOAT32, out=FLOAT32
)


@dataclass(frozen=True, kw_only=True)
class GroupProductJob(Job):
    """Quantized rows times block-quantized weights. A task is a range of rows and of strips."""

    rows: int
    columns: int
    groups: int
    block_groups: int
    """The groups in each block of weights."""
    has_zero_points: int
    strip_size: int
    task_rows: int
    task_strips: int
    low: float
    high: float
    totals: Region
    registers: Region = REGISTERS


GROUP_PRODUCTS = {
    (method, bits): Routine(
        f"kernels.nbits.native.integers.{method}_{bits}",
        GroupProductJob,
        x=FLOAT32,
        strips=np.dtype(np.uint32),
        bias=optional(FLOAT32),
        residual=optional(FLOAT32),
        activation=optional(FLOAT32),
        out=FLOAT32,
    )
    for method, widths in {"pairs": (2, 4), "dots": (2, 4, 8)}.items()
    for bits in widths
}
"""`pairs` sums `vpmaddubsw` in int16, and `dots` uses a four-way dot product. Their bits agree."""


@dataclass(frozen=True, kw_only=True)
class LookupJob(Job):
    """`rows` rows of a table of `height` by `width` numbers. A task is a range of those rows."""

    rows: int
    task_rows: int
    height: int
    width: int
    bits: int
    block_size: int
    blocks: int


LOOK_UP = Routine(
    "kernels.nbits.native.lookup.look_up",
    LookupJob,
    indices=INT64,
    codes=UINT8,
    scales=FLOAT32,
    zero_points=optional(UINT8),
    out=FLOAT32,
)
