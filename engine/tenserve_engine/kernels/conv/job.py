"""The jobs and routines of depthwise and Winograd convolution, and of pooling."""

from dataclasses import dataclass

from tenserve_engine.device.routine import Region, Routine, optional
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.elementwise.job import REGISTERS
from tenserve_engine.kernels.gemm.job import WindowJob

_FLOATS = optional(FLOAT32)


@dataclass(frozen=True, kw_only=True)
class ChannelwiseJob(WindowJob):
    """A window in which each output channel comes from the same input channel alone."""

    task_width: int
    task_lines: int
    bottom: int
    right: int
    counts_padding: int
    """Whether an average divides by the padding too, which reaches to `bottom` and `right`."""
    registers: Region = REGISTERS


def _channelwise(name: str) -> Routine:
    return Routine(
        f"kernels.conv.native.channelwise.{name}",
        ChannelwiseJob,
        x=FLOAT32,
        weights=_FLOATS,
        bias=_FLOATS,
        residual=_FLOATS,
        activation=_FLOATS,
        out=FLOAT32,
    )


DEPTHWISE, AVERAGE_POOL, MAX_POOL = map(_channelwise, ("convolve", "average", "largest"))
OVERLAP = Routine(
    "kernels.conv.native.channelwise.overlap",
    ChannelwiseJob,
    patches=FLOAT32,
    bias=FLOAT32,
    zeros=FLOAT32,
    activation=_FLOATS,
    out=FLOAT32,
)


@dataclass(frozen=True, kw_only=True)
class WinogradJob(WindowJob):
    """A 3×3 convolution in square tiles. A point is one pixel of a tile's transformed patch."""

    channels: int
    padded_channels: int
    """The channels of a transformed pixel, rounded up to whole vectors."""
    depth_block: int
    task_tiles: int
    task_panels: int
    patch_stride: int
    sum_stride: int
    """The elements from one point to the next in `patches` and in `sums`."""
    half: Region
    """One vector of channels, transformed along only one axis."""
    patches: Region
    """The transformed input, as [point, tile, channel]."""
    sums: Region
    """The products with one panel, as [point, tile, PANEL]."""
    pixels: Region
    """The address of each pixel of each tile's patch."""
    table: Region
    """The address of each tile's first point."""
    is_direct: Region
    """For each tile, whether it is computed directly, because its patch holds an outlier."""
    registers: Region = REGISTERS


WINOGRAD = {
    side: Routine(
        f"kernels.conv.native.winograd.convolve_{side}",
        WinogradJob,
        x=FLOAT32,
        panels=FLOAT32,
        direct_panels=FLOAT32,
        gains=FLOAT32,
        zeros=FLOAT32,
        bias=FLOAT32,
        residual=_FLOATS,
        activation=_FLOATS,
        out=FLOAT32,
    )
    for side in (2, 4)
}
"""By the side of the output tile."""
