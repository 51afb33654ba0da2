"""Depthwise convolution, and the job that it shares with pooling."""

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints, ceil_divide
from tenserve_engine.kernels.conv.base import Convolution, ConvolutionCall
from tenserve_engine.kernels.conv.job import DEPTHWISE, ChannelwiseJob
from tenserve_engine.kernels.gemm.tiling import Sweep
from tenserve_engine.kernels.partition import CACHED_ELEMENTS, even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite

_CHANNELWISE_COST = 4


class Depthwise(Convolution):
    name = "conv.depthwise"

    def __init__(self, site: KernelSite, weight: Array) -> None:
        super().__init__(site, weight, len(weight), len(weight))
        self._code = site.link(DEPTHWISE)
        self._taps = site.cache.array("depthwise", [weight], lambda: np.moveaxis(weight, 0, -1))

    def _run(self, x: Array, call: ConvolutionCall) -> None:
        x = self._copier.with_adjacent_columns(call.launcher, x)
        job = call.job(channelwise_job, x)
        call.launch(self._code, job, x=x, weights=self._taps, bias=self._bias)


def channelwise_job(
    threads: int, sweep: Sweep, after: Ints = (0, 0), counts_padding: bool = False
) -> ChannelwiseJob:
    cost = sweep.pixels * sweep.taps * sweep.out_channels * _CHANNELWISE_COST
    wanted = wanted_tasks(cost, threads)
    lines, width = sweep.source[0][0] * sweep.out[0], sweep.out[1]
    task_lines = ceil_divide(lines, wanted)
    most = min(
        ceil_divide(width, ceil_divide(wanted, lines)), CACHED_ELEMENTS // sweep.out_channels
    )
    task_width = even_share(width, most, 4)
    return ChannelwiseJob(
        tasks=ceil_divide(lines, task_lines) * ceil_divide(width, task_width),
        cost=cost,
        task_width=task_width,
        task_lines=task_lines,
        bottom=after[0],
        right=after[1],
        counts_padding=counts_padding,
        **sweep.job_fields(),
    )
