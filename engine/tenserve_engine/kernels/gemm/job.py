"""The jobs and routines of float32 products."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32, INT64
from tenserve_engine.kernels.elementwise.job import REGISTERS

STREAMED_PANELS = {1: 4, 2: 3, 3: 2}
"""By the number of rows, how many panels a product of very few rows reads side by side."""


@dataclass(frozen=True, kw_only=True)
class WindowJob(Job):
    """A window sliding over channels-last images."""

    images: int
    height: int
    width: int
    image_stride: int
    line_stride: int
    pixel_stride: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_height: int
    kernel_width: int
    step_y: int
    step_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int
    low: float
    high: float
    """The output is clamped to these bounds."""


@dataclass(frozen=True, kw_only=True)
class ProductJob(WindowJob):
    """A matrix product whose rows are output pixels. A plain product has a window of 1×1."""

    groups: int
    depth: int
    """The adjacent elements read at each position of the window."""
    depth_block: int
    tap_block: int
    streamed: int
    """The panels to read side by side, in a product of very few rows and one tap; else 0."""
    task_rows: int
    task_panels: int
    table: Region
    """The address of the input for each tap and row."""
    registers: Region = REGISTERS


FLOAT_PRODUCT = Routine(
    "kernels.gemm.native.product.multiply",
    ProductJob,
    x=FLOAT32,
    panels=FLOAT32,
    zeros=optional(FLOAT32),
    bias=optional(FLOAT32),
    residual=optional(FLOAT32),
    activation=optional(FLOAT32),
    out=FLOAT32,
)


@dataclass(frozen=True, kw_only=True)
class MatricesJob(Job):
    """Products of two stacks of matrices, neither packed beforehand."""

    inner_count: int
    rows: int
    depth: int
    columns: int
    task_rows: int
    task_panels: int
    panel: Region
    table: Region


MATRICES = Routine(
    "kernels.gemm.native.batched.matrices",
    MatricesJob,
    strides=INT64,
    a=FLOAT32,
    b=FLOAT32,
    out=FLOAT32,
)
