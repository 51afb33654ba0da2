"""The kernel for `MatMulNBits` whose `accuracy_level` lets its inputs be rounded to int8."""

from functools import lru_cache

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, Region
from tenserve_engine.device.target import TARGET
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.activation import Activation
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.nbits.job import (
    GROUP,
    GROUP_PRODUCTS,
    GROUP_WORDS,
    QUANTIZE_GROUPS,
    STRIP,
    GroupProductJob,
    GroupQuantizationJob,
)
from tenserve_engine.kernels.nbits.weights import constant_weights, lines_of
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.microsoft.block_quantized import BlockWeights
from tenserve_engine.ops.registry import FUSED

_INT8_ACCURACY = 4
# Enough to repay unpacking the weights, while a task's inputs stay near the core.
_MOST_TASK_ROWS = 48
# In the time of a float32 multiply-add: reading a weight from memory, and quantizing an input.
_READING_COST = 1
_QUANTIZING_COST = 16
# How many times longer than usual a task must be.
_TASK_LENGTH = 16


def method_for(bits: int) -> str | None:
    """How this CPU multiplies bytes, if that is quicker than multiplying floats."""
    if TARGET.has("avx512vnni") or TARGET.has("avxvnni"):
        return "dots"
    if bits == 8:
        return None
    return "dots" if TARGET.has("dotprod") else "pairs" if TARGET.has("avx2") else None


@kernel("BlockLinear", domain=FUSED, float32=(0, 2, 4, 5), first=True)
def int8_inputs(site: KernelSite) -> Kernel | Decline:
    if site.attributes.get("accuracy_level") != _INT8_ACCURACY:
        return Decline("its accuracy_level does not allow int8")
    found = constant_weights(site)
    if isinstance(found, Decline):
        return found
    weights, sources = found
    if weights.depth % GROUP or weights.block_size % GROUP:
        return Decline(f"its depth or its block size is not a multiple of {GROUP}")
    if (method := method_for(weights.bits)) is None:
        return Decline("this CPU multiplies floats as quickly")
    product = _GroupProduct(site, method, weights, sources)
    return Kernel(product.over_rows(weights.depth), [site.input(0), site.input(5)])


class _GroupProduct(PackedProduct):
    def __init__(
        self, site: KernelSite, method: str, weights: BlockWeights, sources: list[Array]
    ) -> None:
        bits, columns, has_zero_points = weights.bits, len(weights.packed), bool(site.input(3))
        header = [weights.scales, weights.zero_points][: 1 + has_zero_points]
        recipe = f"{columns} columns of {bits}-bit blocks of {weights.block_size} for int8"
        strips = packed(site, recipe, sources, lambda: lines_of(weights, header), STRIP)
        super().__init__(site, GROUP_PRODUCTS[method, bits], strips, columns, site.constant(4))
        self._quantize, groups = site.link(QUANTIZE_GROUPS), weights.depth // GROUP
        self._inputs = groups, bits, 1.0 if has_zero_points else 2.0 ** (bits - 1)
        self._weights = (
            columns,
            groups,
            weights.block_size // GROUP,
            has_zero_points,
            strips[0].size,
        )

    def _launch(
        self,
        launcher: Launcher,
        rows: Array,
        stride: int,
        residual: Array | None,
        activation: Activation,
        out: Array,
    ) -> None:
        if not (count := out.size // self._columns):
            return
        rounding = _quantization_job(launcher.threads, count, stride, *self._inputs)
        quantized = launcher.empty((rounding.groups, count, GROUP_WORDS))
        launcher.launch(self._quantize, rounding, x=rows, out=quantized)
        launcher.launch(
            self._code,
            _product_job(launcher.threads, count, *self._weights, activation.bounds),
            x=quantized,
            strips=self._panels,
            bias=self._bias,
            residual=residual,
            activation=activation.program,
            out=out,
        )


@lru_cache(maxsize=JOBS_KEPT)
def _quantization_job(
    threads: int, rows: int, stride: int, groups: int, bits: int, zero_point: float
) -> GroupQuantizationJob:
    cost = rows * groups * GROUP * _QUANTIZING_COST
    task_rows = ceil_divide(rows, wanted_tasks(cost, threads))
    return GroupQuantizationJob(
        tasks=ceil_divide(rows, task_rows),
        cost=cost,
        rows=rows,
        row_stride=stride,
        groups=groups,
        bits=bits,
        zero_point=zero_point,
        task_rows=task_rows,
    )


@lru_cache(maxsize=JOBS_KEPT)
def _product_job(
    threads: int,
    rows: int,
    columns: int,
    groups: int,
    block_groups: int,
    has_zero_points: bool,
    strip_size: int,
    bounds: tuple[float, float],
) -> GroupProductJob:
    cost = (rows + 2 * _READING_COST) * groups * GROUP * columns // 2
    task_rows, strips = even_share(rows, _MOST_TASK_ROWS, 4), ceil_divide(columns, STRIP)
    row_ranges = ceil_divide(rows, task_rows)
    # Each task starts with a wait for memory, so a short product has just one for each thread.
    wanted = wanted_tasks(cost, threads)
    if wanted > 1:
        wanted = round_up(wanted_tasks(cost // _TASK_LENGTH, threads), threads)
    task_strips = ceil_divide(strips, ceil_divide(wanted, row_ranges))
    return GroupProductJob(
        tasks=row_ranges * ceil_divide(strips, task_strips),
        cost=cost,
        rows=rows,
        columns=columns,
        groups=groups,
        block_groups=block_groups,
        has_zero_points=has_zero_points,
        strip_size=strip_size,
        task_rows=task_rows,
        task_strips=task_strips,
        low=bounds[0],
        high=bounds[1],
        totals=Region(task_rows * STRIP),
    )
