"""Questions about quantized values."""

import math
from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array, Value
from tenserve_engine.ir.dtypes import INT8, UINT8
from tenserve_engine.ops.fused.quantized import Levels, Term
from tenserve_engine.ops.registry import MICROSOFT
from tenserve_engine.passes.patterns import Pattern, kind_of, ops
from tenserve_engine.passes.queries import input_of, is_float32, number, producer_of
from tenserve_engine.passes.rewriter import Editor

BYTES = UINT8, INT8
QUANTIZE = frozenset({("", "QuantizeLinear"), (MICROSOFT, "QuantizeLinear")})
DEQUANTIZE = frozenset({("", "DequantizeLinear"), (MICROSOFT, "DequantizeLinear")})


def quantize(x: Pattern) -> Pattern:
    return Pattern(QUANTIZE, (x,))


def dequantize(x: Pattern) -> Pattern:
    return Pattern(DEQUANTIZE, (x,))


class Grid(NamedTuple):
    """The one scale and zero point of a tensor: level q stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    def as_inputs(self) -> tuple[Value, Value]:
        """The scale and zero point operands of a QuantizeLinear or DequantizeLinear of uint8."""
        scale, zero_point = np.array(self.scale, np.float32), np.array(self.zero_point, UINT8)
        return Value.of(scale), Value.of(zero_point)

    def term_in(self, result: "Grid") -> Term:
        return Term(float(np.float32(self.scale) / np.float32(result.scale)), self.zero_point)


def grid_of(value: Value) -> Grid | None:
    """The constant grid of the QuantizeLinear or DequantizeLinear that produces `value`."""
    node = producer_of(value)
    scale, zero = number(node.input(1)), node.input(2)
    if scale is None or not 0 < scale < math.inf or node.attributes.get("precision"):
        return None
    source = node.operands[0]
    real, levels = (source, value) if kind_of(node) in QUANTIZE else (value, source)
    if not is_float32(real):
        return None
    if zero is None:
        return Grid(scale, 0)
    if zero.constant is None or zero.constant.size != 1 or zero.dtype != levels.dtype:
        return None
    if zero.constant.dtype.kind not in "iu":
        return None
    return Grid(scale, int(zero.constant.item()))


class Activation(NamedTuple):
    """Computed uint8 levels, and their grid."""

    levels: Value
    grid: Grid


def activation_behind(value: Value) -> Activation | None:
    """What `value` was dequantized from, whoever else reads it."""
    if value.producer is None or kind_of(value.producer) not in DEQUANTIZE:
        return None
    levels, grid = value.producer.operands[0], grid_of(value)
    if grid is None or levels.dtype != UINT8 or levels.constant is not None:
        return None
    return Activation(levels, grid)


class Rounding(NamedTuple):
    """A QuantizeLinear to uint8, with the clips before it taken into its range of levels."""

    source: Value
    grid: Grid
    levels: Levels


def rounding_of(edit: Editor) -> Rounding | None:
    """The root's QuantizeLinear. Rounding keeps order, so a clip before it may follow it."""
    source, grid = edit.root.operands[0], grid_of(edit.result)
    if grid is None or edit.result.dtype != UINT8:
        return None
    levels = Levels(grid.zero_point)
    while next(edit.peel(ops.any_of("Relu", "Clip")(), source), None) is not None:
        bounds = clip_bounds(edit, source)
        if bounds is None or bounds[0] > bounds[1]:
            break
        low, high = levels.nearest(np.array(bounds, np.float32) / np.float32(grid.scale)).tolist()
        source, levels = producer_of(source).operands[0], Levels(grid.zero_point, low, high)
    return Rounding(source, grid, levels)


def clip_bounds(edit: Editor, clipped: Value) -> tuple[float, float] | None:
    """The constant limits of the float32 Relu or Clip that produces `clipped`."""
    if producer_of(clipped).op_type == "Relu":
        return 0.0, math.inf
    bounds = []
    for position, name, default in (1, "min", -math.inf), (2, "max", math.inf):
        given = input_of(clipped, position)
        bound = number(given) if given else edit.attributes(clipped).get(name)
        if (given and bound is None) or (bound is not None and math.isnan(bound)):
            return None
        bounds.append(default if bound is None else bound)
    return bounds[0], bounds[1]


def constant_of(value: Value | None) -> Array | None:
    return None if value is None else value.constant
