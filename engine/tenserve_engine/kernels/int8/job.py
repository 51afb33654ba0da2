"""The jobs and routines of the 8-bit kernels, and the layout of their packed weights."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from tenserve_engine.device.routine import Job, Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8
from tenserve_engine.kernels.elementwise.job import REGISTERS
from tenserve_engine.kernels.gemm.job import WindowJob
from tenserve_engine.kernels.int8.microkernels import CANDIDATES, Microkernel
from tenserve_engine.ops.fused.quantized import Addition, Levels, Term

BYTES = UINT8, INT8
WIDTH = 64
"""The columns of a panel of weights and of a block of sums, on every CPU."""
LINES_PER_WORD = 3
"""A depthwise convolution multiplies this many lines of its window in one dot product."""


class Header(IntEnum):
    """The rows of `WIDTH` words at the start of a panel.

    A row for each step of the sum follows, whose words hold four successive depths of a column.
    """

    INTEGER_BIAS = 0
    SUM = auto()
    """The sum of the column's weights."""
    NEGATIVE_SUM = auto()
    """The sum of its negative weights."""
    CENTERED_SUM = auto()
    """The sum of its weights, each less their zero point."""
    ZERO_POINT = auto()
    SCALE = auto()
    FLOAT_BIAS = auto()


_UNUSED, _GRID = Region(0), Region(2)
HEADER_SIZE = len(Header) * WIDTH
OVERFLOW_SIZE = 3
"""The int32 that name a group of words whose sums could overflow: its row, tap and first word.

A list of them starts with an entry of its own: their count, and the words in each group.
"""
WORDS_PER_OVERFLOW = 10
"""Mending a word costs what its tile saves on this many. For a pair, it is four times as many."""


@dataclass(frozen=True, kw_only=True)
class RoundingFields:
    """The `Levels` that a job rounds its result to, and the `Addition` that may follow."""

    zero_point: int = 0
    lowest: int = 0
    highest: int = 255
    first_ratio: float = 1.0
    first_zero: int = 0
    second_ratio: float = 1.0
    second_zero: int = 0
    total_zero: int = 0
    total_lowest: int = 0
    total_highest: int = 255


def rounding_fields(
    levels: Levels | None = None, addition: Addition | None = None, term: Term | None = None
) -> dict[str, Any]:
    """The values of `RoundingFields`. A lone operand's `term` takes the place of the first."""
    values: dict[str, Any] = {}
    if levels:
        values |= zip(("zero_point", "lowest", "highest"), levels, strict=True)
    if first := addition.first if addition else term:
        values |= zip(("first_ratio", "first_zero"), first, strict=True)
    if addition:
        values |= zip(("second_ratio", "second_zero"), addition.second, strict=True)
        values |= zip(("total_zero", "total_lowest", "total_highest"), addition.levels, strict=True)
    return values


@dataclass(frozen=True, kw_only=True)
class ProductJob(RoundingFields, WindowJob):
    """A product whose rows are output pixels. Strides count words of four channels."""

    taps: int
    words: int
    """The adjacent words read at each tap."""
    block_rows: int
    task_blocks: int
    task_panels: int
    sign_flip: int
    """128 if the input was int8, and its zero point still is."""
    groups: int = 1
    has_row_grids: int = False
    """Whether each row has its own zero point and scale."""
    has_weight_zeros: int = False
    """If so, one more panel follows the weight's, whose first column holds ones."""
    safe_total: int = 0
    """Activations that add up to no more than this cannot overflow int16 with these weights."""
    block_width: int = 0
    """For a depthwise convolution, the pixels of each line that a block holds."""
    table: Region
    """The address of the input for each tap and row."""
    padding: Region
    """A pixel that holds the zero point."""
    sums: Region
    row_sums: Region = _UNUSED
    overflows: Region = _UNUSED
    interleaved: Region = _UNUSED
    """A depthwise block's input, with several lines in each word."""
    registers: Region = REGISTERS


def product_routine(microkernel: Microkernel, is_depthwise: bool) -> Routine:
    """It writes `floats` or `levels`, whichever is given. A residual is laid out like that."""
    module = "depthwise" if is_depthwise else "product"
    return Routine(
        f"kernels.int8.native.{module}.{microkernel.name}",
        ProductJob,
        x=UINT8,
        x_zero=BYTES,
        x_scale=optional(FLOAT32),
        panels=INT32,
        activation=optional(FLOAT32),
        float_residual=optional(FLOAT32),
        floats=optional(FLOAT32),
        level_residual=optional(UINT8),
        levels=optional(UINT8),
    )


PRODUCT = {microkernel: product_routine(microkernel, False) for microkernel in CANDIDATES}
DEPTHWISE = {microkernel: product_routine(microkernel, True) for microkernel in CANDIDATES}


@dataclass(frozen=True, kw_only=True)
class StagingJob(Job):
    """Copies images of any layout into words of four channels. Source strides count bytes."""

    lines: int
    task_lines: int
    height: int
    width: int
    image_stride: int
    line_stride: int
    pixel_stride: int
    channel_stride: int
    groups: int
    depth: int
    """The channels of a group. Each group starts a new word."""
    left: int
    right: int
    """The pixels of padding at each end of a line."""
    sign_flip: int


STAGE = Routine("kernels.int8.native.staging.stage", StagingJob, x=BYTES, x_zero=BYTES, out=UINT8)


@dataclass(frozen=True, kw_only=True)
class PoolJob(RoundingFields, WindowJob):
    """Strides count bytes."""

    task_lines: int
    bottom: int
    right: int
    counts_padding: int


MAX_POOL = Routine("kernels.int8.native.pooling.largest", PoolJob, x=UINT8, out=UINT8)
AVERAGE_POOL = Routine("kernels.int8.native.pooling.average", PoolJob, x=UINT8, out=UINT8)


@dataclass(frozen=True, kw_only=True)
class FlatJob(RoundingFields, Job):
    """One run of adjacent elements, cut into equal parts."""

    size: int
    task_size: int
    scale: float = 1.0


_CONVERSIONS = "kernels.int8.native.conversions"
QUANTIZE = Routine(f"{_CONVERSIONS}.quantize", FlatJob, x=FLOAT32, out=UINT8)
DEQUANTIZE = Routine(
    f"{_CONVERSIONS}.dequantize", FlatJob, x=UINT8, x_zero=optional(UINT8), out=FLOAT32
)
ADD = Routine(f"{_CONVERSIONS}.add", FlatJob, x=UINT8, other=UINT8, out=UINT8)
LOOK_UP = Routine(f"{_CONVERSIONS}.look_up", FlatJob, x=BYTES, table=BYTES, out=BYTES)


@dataclass(frozen=True, kw_only=True)
class SlicesJob(Job):
    """A run of adjacent elements in slices, each of which has extremes of its own."""

    size: int
    slices: int
    slice_size: int
    task_slices: int
    slice_rows: int
    """How many times each slice reports its grid, when there are spans."""
    grid: Region = _GRID


EXTREMES = Routine(f"{_CONVERSIONS}.find_extremes", SlicesJob, x=FLOAT32, extremes=FLOAT32)
DYNAMIC_QUANTIZE = Routine(
    f"{_CONVERSIONS}.quantize_dynamically",
    SlicesJob,
    x=FLOAT32,
    extremes=FLOAT32,
    spans=optional(INT64),
    out=UINT8,
    scale=FLOAT32,
    zero_point=UINT8,
)
