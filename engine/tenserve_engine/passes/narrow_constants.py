"""Keeps large embedding tables and weights as narrow as the file has them.

A file may widen a whole constant, with DequantizeLinear or Cast, before it looks rows up in it or
multiplies by it. Folding would make that a float32 copy, so these rules come first. They need no
types but those of constants.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array, Graph, Value
from tenserve_engine.ir.dtypes import FLOAT16, FLOAT32
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops.registry import MICROSOFT
from tenserve_engine.passes.patterns import kind_of
from tenserve_engine.passes.quantized.grids import DEQUANTIZE, QUANTIZE
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule
from tenserve_engine.storage.cache import Cache

# Smaller constants cost little as float32, and are quicker so.
_FEWEST_ELEMENTS = 2**17
_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
# For weights with one scale a column. Longer blocks would save little more memory.
_BLOCK_SIZE = 128
_GATHER, _MATMUL, _CAST, _TRANSPOSE = (("", n) for n in ("Gather", "MatMul", "Cast", "Transpose"))


class _Quantized(NamedTuple):
    """A constant matrix. `scale` and `zero_point` have an axis for each of its own."""

    levels: Array
    scale: Array
    zero_point: Array | None
    block: tuple[int, int]
    """The rows and the columns that share each scale."""

    @property
    def transposed(self) -> "_Quantized":
        zero_point = None if self.zero_point is None else self.zero_point.T
        return _Quantized(self.levels.T, self.scale.T, zero_point, (self.block[1], self.block[0]))


def rules(graph: Graph, cache: Cache) -> list[Rule]:
    """The rules that may apply to this graph."""
    nodes = list(graph.all_nodes())
    widening = (node for node in nodes if kind_of(node) in (_CAST, *DEQUANTIZE))
    if all(_matrix_behind(node.input(0)) is None for node in widening):
        return []
    found = [Rule(frozenset({_GATHER}), _gather_before_widening)]
    # Where activations are quantized too, products run in integers.
    if QUANTIZE.isdisjoint(map(kind_of, nodes)):
        found.append(Rule(frozenset({_MATMUL}), partial(_product_in_blocks, cache=cache)))
    return found


def _is_transposition(value: Value) -> bool:
    node = value.producer
    if node is None or kind_of(node) != _TRANSPOSE:
        return False
    return tuple(node.attributes.get("perm", (1, 0))) == (1, 0)


def _matrix_behind(value: Value | None) -> Array | None:
    """The large constant matrix that `value` is, or is the transpose of."""
    if value and value.producer and _is_transposition(value):
        matrix = _matrix_behind(value.producer.input(0))
        return None if matrix is None else matrix.T
    matrix = value.constant if value else None
    is_large = matrix is not None and matrix.ndim == 2 and matrix.size >= _FEWEST_ELEMENTS
    return matrix if is_large else None


def _quantized_behind(edit: Editor, value: Value) -> _Quantized | None:
    node = value.producer
    if node and _is_transposition(value):
        inner = _quantized_behind(edit, node.operands[0])
        return inner and inner.transposed
    if node is None or kind_of(node) not in DEQUANTIZE:
        return None
    levels, attributes = _matrix_behind(node.input(0)), edit.attributes(value)
    scale, *zero_points = (operand.constant for operand in node.operands[1:])
    if levels is None or levels.dtype.name not in _BITS or attributes["output_dtype"]:
        return None
    if scale is None or scale.dtype not in (FLOAT16, FLOAT32) or not -2 <= attributes["axis"] < 2:
        return None
    if any(x is None or (x.shape, x.dtype) != (scale.shape, levels.dtype) for x in zero_points):
        return None
    axis, block = attributes["axis"] % 2, list(levels.shape)
    if scale.size > 1 and attributes["block_size"] > 0:
        block[axis], block[1 - axis] = attributes["block_size"], 1
    elif scale.size > 1:
        block[axis] = 1
    shape = tuple(map(ceil_divide, levels.shape, block))
    if scale.size > 1 and scale.shape != (shape if attributes["block_size"] else (shape[axis],)):
        return None
    zero_point = next((x.reshape(shape) for x in zero_points if x is not None), None)
    return _Quantized(levels, scale.reshape(shape), zero_point, (block[0], block[1]))


def _gather_before_widening(edit: Editor) -> Replacement:
    table, indices = edit.root.operands
    node = table.producer
    if node is None or edit.attributes(edit.result)["axis"] not in (0, -2):
        return None

    def rows_of(matrix: Array) -> Value:
        return edit.add("Gather", Value.of(matrix), indices)

    if kind_of(node) == _CAST:
        matrix = _matrix_behind(node.input(0))
        if matrix is None or not matrix.flags.c_contiguous or matrix.itemsize >= 4:
            return None
        return edit.add_node("Cast", "", node.version, [rows_of(matrix)], node.attributes)
    found = _quantized_behind(edit, table)
    if found is None or not found.levels.flags.c_contiguous:
        return None
    if found.block[0] not in (1, len(found.levels)):
        return None
    grid = [x for x in (found.scale, found.zero_point) if x is not None]
    if len(found.scale) == 1 and found.block[1] in (1, found.levels.shape[1]):
        shared = (Value.of(x.reshape(-1)) for x in grid)
        return edit.add("DequantizeLinear", rows_of(found.levels), *shared, axis=-1)
    operands = map(rows_of, (found.levels, *grid))
    return edit.add("DequantizeLinear", *operands, axis=-1, block_size=found.block[1])


def _product_in_blocks(edit: Editor, cache: Cache) -> Replacement:
    x, weight = edit.root.operands
    found = _quantized_behind(edit, weight)
    if found is None:
        return None
    levels, scale, zero_point, (columns_per_scale, depth_per_scale) = found.transposed
    (columns, depth), bits = levels.shape, _BITS[levels.dtype.name]
    block_size = _BLOCK_SIZE if depth_per_scale >= depth else depth_per_scale
    if columns_per_scale not in (1, columns) or block_size < 16 or block_size.bit_count() > 1:
        return None
    blocks = columns, ceil_divide(depth, block_size)
    offset = 0 if levels.dtype.name.startswith("u") else 2 ** (bits - 1)

    def pack() -> Array:
        fields = np.zeros((columns, blocks[1] * block_size), np.uint8)
        fields[:, :depth] = levels.astype(np.int16) + offset
        return fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4

    zeros = np.full(blocks, offset, scale.dtype)
    if zero_point is not None:
        zeros += zero_point.astype(scale.dtype)
    codes = cache.array(f"{bits}-bit blocks of {block_size}", [levels], pack)
    operands = map(Value.of, (codes, np.broadcast_to(scale, blocks).copy(), zeros))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    return edit.add_node("MatMulNBits", MICROSOFT, 1, [x, *operands], sizes)
