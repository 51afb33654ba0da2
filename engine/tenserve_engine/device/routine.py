"""What planning tells each compiled kernel. Sizes and strides count 4-byte elements.

A kernel reads its job as a C struct, so fields are only integers and floats.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import IntEnum, auto
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

MAX_OPERANDS = 10
COMMAND_SIZE = 2 + MAX_OPERANDS
"""A queued launch, in int64: the addresses of its kernel, its job and its operands."""
FORMULA_INPUTS = 6
FORMULA_REGISTERS = 16
FORMULA_BLOCK = 1024
"""A formula works on this many elements at a time, so its registers stay in the L1 cache."""
FORMULA_SCRATCH = FORMULA_REGISTERS * (FORMULA_BLOCK + 16) + 8 * FORMULA_REGISTERS


@dataclass(frozen=True, kw_only=True)
class Job:
    tasks: int
    """The kernel is called once for each, on any thread."""
    cost: int
    """Roughly, in multiply-adds."""
    scratch: int = 0
    """The elements of private memory that a task needs."""

    @cached_property
    def packed(self) -> bytes:
        kind: type = type(self)
        layout, values = _struct_of(kind)
        return layout.pack(*values(self))


@cache
def _struct_of(kind: type) -> tuple[struct.Struct, Callable[[Job], Any]]:
    layout = "".join("q" if field.type is int else "f4x" for field in fields(kind))
    return struct.Struct(layout), attrgetter(*(field.name for field in fields(kind)))


@dataclass(frozen=True, kw_only=True)
class FlatJob(Job):
    """One run of adjacent elements, cut into equal parts."""

    size: int
    task_size: int
    signed: int


@dataclass(frozen=True, kw_only=True)
class RowsJob(Job):
    """Rows of adjacent elements, each handled on its own."""

    rows: int
    columns: int
    row_stride: int
    task_rows: int
    epsilon: float = 0.0
    centered: int = 0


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


@dataclass(frozen=True, kw_only=True)
class ChannelwiseJob(WindowJob):
    """Each output channel comes from the same input channel alone."""

    task_width: int
    task_lines: int
    bottom: int = 0
    right: int = 0
    counts_padding: int = 0


@dataclass(frozen=True, kw_only=True)
class WinogradJob(WindowJob):
    channels: int
    task_tiles: int
    task_panels: int


@dataclass(frozen=True, kw_only=True)
class MatricesJob(Job):
    """Products of two stacks of matrices, neither packed beforehand."""

    inner_count: int
    rows: int
    depth: int
    columns: int
    task_rows: int
    task_panels: int


STREAMED_BLOCK_ROWS = 3
"""Up to this many rows meet block-quantized weights while those are still in registers."""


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


@dataclass(frozen=True, kw_only=True)
class AttentionJob(Job):
    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    heads_per_key: int
    task_queries: int
    block_queries: int
    scale: float
    zero_undefined: int
    hiding: float
    """A mask value below this takes the place of its score, be that NaN."""
    causal_offset: int
    """Query i sees the keys up to `i + causal_offset`."""


@dataclass(frozen=True, kw_only=True)
class FormulaJob(Job):
    """Elementwise work over [outer..., rows, columns], with strides in a table beside it."""

    outer_rank: int
    rows: int
    columns: int
    inputs: int
    block_rows: int
    block_columns: int
    blocks: int
    task_blocks: int
    joins_rows: int
    """Rows are too short to fill vectors, so a block is made one run."""


@dataclass(frozen=True, kw_only=True)
class ResampleJob(Job):
    """The middle axis of a dense [outer, old, inner] array, resized to `new`."""

    outer: int
    old: int
    new: int
    inner: int
    taps: int
    task_rows: int


@dataclass(frozen=True, kw_only=True)
class RecurrentJob(Job):
    steps: int
    batch: int
    hidden: int
    directions: int
    first_is_reversed: int
    task_rows: int


TREES_AT_ONCE = 8
"""A row goes down this many trees side by side, so that their loads overlap."""


@dataclass(frozen=True, kw_only=True)
class ForestJob(Job):
    rows: int
    row_stride: int
    feature_stride: int
    columns: int
    """The signed features that some branch compares."""
    trees: int
    first_leaf: int
    targets: int
    task_rows: int


class Opcode(IntEnum):
    """A formula's instructions. Each has registers `a` and `b` and constants `c` and `d`."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    PRELU = auto()
    SCALE = auto()
    SHIFT = auto()
    DIVIDE_BY = auto()
    DIVIDE_INTO = auto()
    CLAMP = auto()
    LEAKY = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    ERF = auto()
    TANH = auto()
    SIGMOID = auto()
    HARD_SIGMOID = auto()
    HARD_SWISH = auto()
    SWISH = auto()
    GELU = auto()
    GELU_TANH = auto()
    ROUND_TO_STEP = auto()


INSTRUCTION_SIZE = 6
"""The opcode, the target, `a` and `b` as int32, then `c` and `d`. A program starts with a count."""


class Mailbox(IntEnum):
    """The int64 fields through which a run hands a launch to one worker thread."""

    STATE = 0
    LAUNCH = auto()
    SEAT = auto()
    READ_END = auto()
    WRITE_END = auto()


class Crew(IntEnum):
    """The int64 fields that describe a run's threads. One mailbox address a worker follows."""

    SCRATCH = 0
    SCRATCH_STRIDE = auto()
    WORKERS = auto()
    MAILBOXES = auto()
