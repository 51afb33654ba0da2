"""3×3 convolution by Winograd's minimal filtering, in tiles of 4×4 or 2×2."""

import numpy as np

from tenserve_engine.device.routine import POINTER, Region
from tenserve_engine.device.target import CACHE_LINE, LANES, PANEL, TILE_ROWS
from tenserve_engine.ir import Array, Shape, dims
from tenserve_engine.ir.dtypes import INT32
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.conv.base import Convolution, ConvolutionCall
from tenserve_engine.kernels.conv.direct import direct_panels
from tenserve_engine.kernels.conv.job import WINOGRAD, WinogradJob
from tenserve_engine.kernels.conv.transforms import transforms
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.partition import DEPTH_BLOCK, even_share
from tenserve_engine.kernels.registry import KernelSite

_LEAST_GAIN = np.float32(1e-20)


class Winograd(Convolution):
    def __init__(self, site: KernelSite, weight: Array) -> None:
        super().__init__(site, weight, weight.shape[1], len(weight))
        self._side = side = _tile_side(weight, site.node.outputs[0].shape)
        self._code = site.link(WINOGRAD[side])
        self.name = f"conv.winograd_{side}x{side}"

        def matrix() -> Array:
            both_axes = np.kron(transforms(side).weights, transforms(side).weights)
            points = both_axes @ weight.transpose(2, 3, 1, 0).reshape(9, -1)
            transformed: Array = points.astype(np.float32).reshape(-1, len(weight))
            return transformed

        self._panels = packed(site, f"Winograd tiles of {side}", [weight], matrix)
        self._direct_panels, self._gains = direct_panels(site, weight, 1), _gains(weight)

    def _run(self, x: Array, call: ConvolutionCall) -> None:
        x = self._copier.with_adjacent_columns(call.launcher, x)
        job = call.job(_job, x, self._side)
        call.launch(
            self._code,
            job,
            x=x,
            panels=self._panels,
            direct_panels=self._direct_panels,
            gains=self._gains,
            zeros=self._zeros,
            bias=self._bias,
        )


def _gains(weight: Array) -> Array:
    """How much each input channel matters: the square of its largest weight, scaled to 1."""
    by_channel = weight.reshape(len(weight), -1)
    largest = np.maximum(by_channel.max(0), -by_channel.min(0)).reshape(-1, 9).max(1)
    # Even a channel with no weights must show its infinities.
    gains: Array = np.maximum(np.square(largest / (largest.max() or 1)), _LEAST_GAIN)
    return gains


def _tile_side(weight: Array, out: Shape | None) -> int:
    """The side of the output tile. Large tiles have more weights, which a small image wastes."""
    pixels = None if out is None else dims.product(out[2:])
    if isinstance(pixels, int):
        return 4 if pixels > 64 else 2
    return 4 if weight.shape[0] * weight.shape[1] <= 256 * 256 else 2


def _job(threads: int, sweep: Sweep, side: int) -> WinogradJob:
    (images, _, _, channels), points = sweep.source[0], (side + 2) ** 2
    tiles = images * ceil_divide(sweep.out[0], side) * ceil_divide(sweep.out[1], side)
    panels = ceil_divide(sweep.out_channels, PANEL)
    task_tiles = even_share(tiles, 4 * TILE_ROWS + 2, TILE_ROWS if tiles > 5 * TILE_ROWS else 1)
    blocks = ceil_divide(tiles, task_tiles)
    # Every range of panels transforms its tiles again, so there are only enough to share evenly.
    ranges = 1 if blocks % threads == 0 or blocks >= 4 * threads else min(panels, threads)
    task_panels = ceil_divide(panels, ranges)
    padded = round_up(channels, LANES)
    # The extra line keeps a patch's points out of each other's cache sets.
    patch_stride, sum_stride = (task_tiles * width + CACHE_LINE for width in (padded, PANEL))
    return WinogradJob(
        tasks=blocks * ceil_divide(panels, task_panels),
        cost=tiles * points * channels * sweep.out_channels,
        channels=channels,
        padded_channels=padded,
        depth_block=even_share(channels, DEPTH_BLOCK, 16),
        task_tiles=task_tiles,
        task_panels=task_panels,
        patch_stride=patch_stride,
        sum_stride=sum_stride,
        half=Region(points * LANES),
        patches=Region(points * patch_stride),
        sums=Region(points * sum_stride),
        pixels=Region(task_tiles * points, POINTER),
        table=Region(task_tiles, POINTER),
        is_direct=Region(task_tiles, INT32),
        **sweep.job_fields(),
    )
