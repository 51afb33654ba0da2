"""Operators whose weights are packed into bytes and quantized in blocks."""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Shape
from tenserve_engine.ir.sizes import ceil_divide, runs
from tenserve_engine.ops.batch_rules import all_but_last
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import (
    positive,
    require_broadcast_to,
    require_choice,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened

# Weights are expanded this many at a time, so that they go from the cache into the product.
_PANEL_ELEMENTS = 1 << 18


@cache
def _byte_table(bits: int) -> Array:
    """For each byte, its fields as float32, lowest first, in one opaque item."""
    fields: Array = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (2**bits - 1)
    return fields.astype(np.float32).view(f"V{32 // bits}").ravel()


def unpacked(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, as a new float32 array."""
    if bits == 8:
        return packed.astype(np.float32)
    fields: Array = _byte_table(bits).take(packed, mode="clip")
    return fields.view(np.float32)


def _as_matrix(name: str, x: Array, height: int, width: int) -> Array:
    if x.size != height * width:
        raise OperatorError(f"{name} has {x.size} values; it must have {height} × {width}")
    return x.reshape(height, width)


class BlockWeights(NamedTuple):
    """MatMulNBits' weight, checked and in one layout: a row for each of the N outputs."""

    packed: Array
    """uint8 [N, blocks * block_size * bits / 8], with the first element in the lowest bits."""
    scales: Array
    """float32 [N, blocks]."""
    zero_points: Array
    """float32 [N, blocks]; a broadcast view where the node has none."""
    block_of: Array | None
    """The block of each of the K inputs, if they are not in order."""
    depth: int
    """K."""
    bits: int
    block_size: int

    def dequantized(self, outputs: slice = slice(None)) -> Array:
        """These rows of the float32 [N, K] weight."""
        values = unpacked(self.packed[outputs], self.bits)
        scales, zero_points = self.scales[outputs], self.zero_points[outputs]
        if self.block_of is not None:
            values[:, : self.depth] -= zero_points[:, self.block_of]
            values[:, : self.depth] *= scales[:, self.block_of]
        else:
            blocks = values.reshape(*scales.shape, self.block_size)
            blocks -= zero_points[..., None]
            blocks *= scales[..., None]
        return values[:, : self.depth]

    def times(self, vectors: Array) -> Array:
        """The [M, N] product with these [M, K] inputs."""
        width = len(self.packed)
        y = np.empty((len(vectors), width), vectors.dtype)
        panels = runs(width, max(_PANEL_ELEMENTS // self.depth, len(vectors)))
        for outputs in interruptible(panels):
            np.matmul(vectors, self.dequantized(outputs).T, out=y[:, outputs])
        return y


@op(
    "MatMulNBits",
    domain=MICROSOFT,
    shape=lambda site: (*site.shape(0)[:-1], site["N"]),
    dtype=input_dtype,
    rows=all_but_last,
)
class MatMulNBits:
    """`accuracy_level` only permits less precision, so this product is always in float32."""

    def __init__(
        self,
        *,
        K: int,
        N: int,
        block_size: int,
        accuracy_level: int = 0,
        bits: int = 4,
        weight_prepacked: int = 0,
    ) -> None:
        require_choice("bits", bits, (2, 4, 8))
        if weight_prepacked:
            raise OperatorError("its weight is packed for a GPU; quantize the model for the CPU")
        if block_size < 16 or block_size.bit_count() != 1:
            raise OperatorError(f"block_size is {block_size}; it must be a power of two from 16 up")
        self.depth, self.width = positive("K", K), positive("N", N)
        self.bits, self.block_size = bits, block_size

    def weights(
        self,
        packed: Array,
        scales: Array,
        zero_points: Array | None = None,
        block_of: Array | None = None,
    ) -> BlockWeights:
        """From the node's inputs 1 to 4."""
        width, bits, blocks = self.width, self.bits, ceil_divide(self.depth, self.block_size)
        if packed.dtype != np.uint8:
            raise OperatorError(f"B is {packed.dtype}; it must be uint8")
        packed = _as_matrix("B", packed, width, blocks * self.block_size * bits // 8)
        scales = _as_matrix("scales", widened(scales), width, blocks)
        if zero_points is None:
            zero_points = np.broadcast_to(np.float32(2 ** (bits - 1)), scales.shape)
        elif zero_points.dtype == np.uint8:
            octets = _as_matrix("zero_points", zero_points, width, ceil_divide(blocks * bits, 8))
            zero_points = unpacked(octets, bits)[:, :blocks]
        else:
            zero_points = _as_matrix("zero_points", widened(zero_points), width, blocks)
        if block_of is not None:
            block_of = block_of[: self.depth]
            require_shape("g_idx", block_of, self.depth)
            require_within("g_idx", block_of, 0, blocks - 1)
        return BlockWeights(
            packed, scales, zero_points, block_of, self.depth, bits, self.block_size
        )

    def __call__(
        self,
        x: Array,
        packed: Array,
        scales: Array,
        zero_points: Array | None = None,
        block_of: Array | None = None,
        bias: Array | None = None,
        /,
    ) -> Array:
        require_shape("the input", x, *x.shape[:-1], self.depth)
        vectors = widened(x).reshape(-1, self.depth)
        if packed.size:
            y = self.weights(packed, scales, zero_points, block_of).times(vectors)
        else:
            y = np.zeros((len(vectors), self.width), vectors.dtype)
        if bias is not None:
            require_shape("the bias", bias, self.width)
            y += widened(bias)
        return y.reshape(*x.shape[:-1], self.width).astype(x.dtype, copy=False)


def _fields_per_byte(dtype: DType, bits: int) -> int:
    return 8 // bits if dtype == np.uint8 else 1


def _gathered_shape(site: Site) -> Shape:
    *leading, last = site.shape(0)
    shape = (*leading, last * _fields_per_byte(site.dtype(0), site["bits"]))
    axis = normalize_axis(site["gather_axis"], len(shape))
    return *shape[:axis], *site.shape(1), *shape[axis + 1 :]


def _gathered_rows(site: Site, position: int, axis: int) -> int | None:
    return axis + normalize_axis(site["gather_axis"], site.rank(0)) if position == 1 else None


@op(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    shape=_gathered_shape,
    dtype=lambda site: site.dtype(2),
    rows=_gathered_rows,
    looks_up=True,
)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    /,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    axis, blocked = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    require_rank("scales", scales, data.ndim)
    fields = _fields_per_byte(data.dtype, bits)
    if fields > 1 and axis == data.ndim - 1:
        raise OperatorError("it cannot gather along the axis that is packed into bytes")
    shape = (*data.shape[:-1], data.shape[-1] * fields)
    block_size = positive("block_size", block_size or shape[blocked])
    blocks = (*shape[:blocked], ceil_divide(shape[blocked], block_size), *shape[blocked + 1 :])
    require_broadcast_to(scales, blocks, "scales")
    size, wanted = shape[axis], indices.ravel()
    outside = (wanted < -size) | (wanted >= size)
    wanted = wanted % positive("the size of the gathered axis", size)
    lead: Any = (slice(None),) * axis

    def pick(x: Array, at: Array) -> Array:
        picked = x[*lead, at]
        return unpacked(picked, bits) if x.dtype == np.uint8 else picked.astype(np.float32)

    def for_each_value(x: Array) -> Array:
        picked = pick(x, wanted // block_size if axis == blocked else wanted)
        if fields > 1:
            picked = picked[..., : blocks[-1]]
        if axis == blocked:
            return picked
        return picked.take(np.arange(shape[blocked]) // block_size, blocked)

    y = pick(data, wanted)
    if zero_points is not None:
        require_shape("zero_points", zero_points, *blocks[:-1], ceil_divide(blocks[-1], fields))
        y -= for_each_value(zero_points)
    elif data.dtype == np.uint8:
        y -= 2 ** (bits - 1)
    y *= for_each_value(np.broadcast_to(scales, blocks))
    y[*lead, outside] = 0
    return y.reshape(*shape[:axis], *indices.shape, *shape[axis + 1 :]).astype(
        scales.dtype, copy=False
    )
