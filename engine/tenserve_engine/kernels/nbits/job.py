"""The job and routines of products with block-quantized weights."""

from dataclasses import dataclass

import numpy as np

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.elementwise.job import REGISTERS

STREAMED_BLOCK_ROWS = 3
"""Up to this many rows are multiplied by the weights while those are still in registers."""


@dataclass(frozen=True, kw_only=True)
class BlockProductJob(Job):
    """Rows times a weight of a few bits, with a scale and an offset for each block of depth."""

    rows: int
    row_stride: int
    depth: int
    columns: int
    block_size: int
    blocks: int
    blocks_at_once: int
    task_rows: int
    task_panels: int
    low: float
    high: float
    expanded: Region
    """The blocks in use, of one panel, as float32."""
    table: Region
    registers: Region = REGISTERS


BLOCK_PRODUCTS = {
    bits: Routine(
        f"kernels.nbits.native.multiply_{bits}",
        BlockProductJob,
        x=FLOAT32,
        panels=np.dtype(np.uint32),
        bias=optional(FLOAT32),
        residual=optional(FLOAT32),
        activation=optional(FLOAT32),
        out=FLOAT32,
    )
    for bits in (2, 4, 8)
}
