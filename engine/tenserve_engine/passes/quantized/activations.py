"""Keeps activations in uint8 through what lies between a quantized model's products."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array, Value
from tenserve_engine.ir.dtypes import INT8, UINT8
from tenserve_engine.ops.fused.formula import STANDARD_OPERATIONS
from tenserve_engine.ops.fused.quantized import Addition
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.patterns import fused, kind_of, ops
from tenserve_engine.passes.quantized.grids import (
    BYTES,
    DEQUANTIZE,
    QUANTIZE,
    activation_behind,
    constant_of,
    dequantize,
    grid_of,
    quantize,
    rounding_of,
)
from tenserve_engine.passes.queries import may_equal, number, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_EVERY_BYTE = np.arange(256, dtype=UINT8)
# Adding 128 to a level and to its zero point changes its type and keeps its meaning.
_TO_UNSIGNED = _EVERY_BYTE ^ 128
_TO_SIGNED = _TO_UNSIGNED.view(INT8)

# Each output element of these is an input element, chosen by its place or by order.
_selection = ops.any_of(
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "MaxPool", "Pad")
)
_ELEMENTWISE = {
    *(("", name) for name in STANDARD_OPERATIONS),
    *(("", name) for name in ("Clip", "Celu", "Elu", "Log", "Mish", "Pow", "Selu", "Softplus")),
    *QUANTIZE,
    *DEQUANTIZE,
}
_LONGEST_CHAIN = 8
# Past this ratio of scales, a sum of levels could leave the int32 that kernels round it to.
_LARGEST_RATIO = 2**20


def _look_up(edit: Editor, x: Value, table: Array) -> Value:
    is_identity = table.dtype == x.dtype and np.array_equal(table.view(UINT8), _EVERY_BYTE)
    return x if is_identity else edit.fuse("Lookup", x, Value.of(table))


@rule(lambda x: quantize(x))
def quantize_to_unsigned(edit: Editor, x: Value) -> Replacement:
    """The CPUs' dot products want unsigned activations. The conversions cancel inside a model."""
    grid = grid_of(edit.result)
    if grid is None or edit.result.dtype != INT8:
        return None
    unsigned = grid._replace(zero_point=grid.zero_point + 128)
    return _look_up(edit, edit.add("QuantizeLinear", x, *unsigned.as_inputs()), _TO_SIGNED)


@rule(lambda x: dequantize(x))
def dequantize_from_unsigned(edit: Editor, x: Value) -> Replacement:
    grid = grid_of(edit.result)
    if grid is None or x.dtype != INT8 or x.constant is not None:
        return None
    unsigned = grid._replace(zero_point=grid.zero_point + 128)
    return edit.add("DequantizeLinear", _look_up(edit, x, _TO_UNSIGNED), *unsigned.as_inputs())


def _table_behind(value: Value) -> tuple[Value, Array] | None:
    node = value.producer
    if node is None or kind_of(node) != (FUSED, "Lookup"):
        return None
    source, table = node.operands
    return None if table.constant is None else (source, table.constant)


@rule(lambda x, table: fused.Lookup(x, table))
def join_lookups(edit: Editor, x: Value, table: Value) -> Replacement:
    inner = _table_behind(x)
    if inner is None or table.constant is None:
        return None
    source, first = inner
    return _look_up(edit, source, table.constant[first.view(UINT8)])


def _select_from(edit: Editor, levels: Value, fill: int) -> Sequence[Value]:
    """The root's selection, made from uint8 `levels` instead. Padding is with `fill`."""
    node = edit.root
    inputs = [levels, *node.inputs[1:]]
    if node.op_type == "Pad":
        inputs[2:3] = [Value.of(np.array(fill, UINT8))]
    return edit.add_node(node.op_type, "", node.version, inputs, node.attributes, len(node.outputs))


def _only_selects(edit: Editor) -> bool:
    node = edit.root
    if node.op_type == "Pad":
        return node.input(1) is not None
    return node.op_type != "MaxPool" or len(node.outputs) == 1


@rule(lambda x: _selection(x))
def select_before_dequantizing(edit: Editor, x: Value) -> Replacement:
    activation = activation_behind(x)
    if activation is None or not _only_selects(edit):
        return None
    fill = edit.root.input(2) if edit.root.op_type == "Pad" else None
    if fill and number(fill) != 0:
        return None
    levels, grid = activation
    selected = _select_from(edit, levels, grid.zero_point)
    return [edit.add("DequantizeLinear", part, *grid.as_inputs()) for part in selected]


@rule(lambda x: _selection(x))
def select_from_unsigned(edit: Editor, x: Value) -> Replacement:
    behind = _table_behind(x)
    if behind is None or not np.array_equal(behind[1], _TO_SIGNED) or not _only_selects(edit):
        return None
    given = edit.root.input(2) if edit.root.op_type == "Pad" else None
    fill = constant_of(given) if given else np.zeros(())
    if fill is None or behind[0].dtype != UINT8:
        return None
    selected = _select_from(edit, behind[0], int(fill.item()) + 128)
    return [_look_up(edit, part, _TO_SIGNED) for part in selected]


class _Tabulated(NamedTuple):
    """A value as a function of one tensor of bytes."""

    source: Value
    table: Array


def _tabulate(edit: Editor, value: Value, depth: int) -> _Tabulated | None:
    """Runs the elementwise operators behind `value` on every byte."""
    if depth and value.dtype in BYTES:
        return _Tabulated(*_table_behind(value) or (value, _EVERY_BYTE.view(value.dtype)))
    node = value.producer
    if node is None or kind_of(node) not in _ELEMENTWISE or depth > _LONGEST_CHAIN:
        return None
    sources: set[Value] = set()
    arguments: list[Array | None] = []
    for operand in node.inputs:
        if operand is None:
            arguments.append(None)
        elif operand.constant is not None and operand.constant.size == 1:
            arguments.append(operand.constant.reshape(()))
        elif operand.constant is None and (known := _tabulate(edit, operand, depth + 1)):
            sources.add(known.source)
            arguments.append(known.table)
        else:
            return None
    if len(sources) != 1:
        return None
    return _Tabulated(sources.pop(), np.asarray(edit.operators[node].bind(node)(*arguments)))


@rule(lambda x: quantize(x))
def tabulate_function(edit: Editor, x: Value) -> Replacement:
    """Make a table of a function between two grids, or a change of grid: it has 256 answers."""
    result = edit.result
    known = _tabulate(edit, result, 0) if result.dtype == UINT8 and grid_of(result) else None
    if known is None or x.rank is None or known.source.rank != x.rank:
        return None
    return _look_up(edit, *known)


@rule(lambda x: quantize(x))
def quantize_addition(edit: Editor, x: Value) -> Replacement:
    rounding = rounding_of(edit)
    found = rounding and next(edit.peel(ops.Add(), rounding.source), None)
    if rounding is None or found is None:
        return None
    a, b = map(activation_behind, producer_of(rounding.source).operands)
    if not a or not b or not a.levels.shape or not may_equal(a.levels.shape, b.levels.shape or ()):
        return None
    first, second = a.grid.term_in(rounding.grid), b.grid.term_in(rounding.grid)
    if max(first.ratio, second.ratio) > _LARGEST_RATIO:
        return None
    addition = Addition(first, second, rounding.levels)
    return edit.fuse("QuantizedAdd", a.levels, b.levels, addition=addition)


@rule(lambda x: quantize(x))
def quantize_average(edit: Editor, x: Value) -> Replacement:
    rounding, pools = rounding_of(edit), ops.any_of("AveragePool", "GlobalAveragePool")
    if rounding is None or next(edit.peel(pools(), rounding.source), None) is None:
        return None
    pool = producer_of(rounding.source)
    activation = activation_behind(pool.operands[0])
    term = activation and activation.grid.term_in(rounding.grid)
    if not activation or not term or term.ratio > _LARGEST_RATIO:
        return None
    attributes = pool.attributes | {"term": term, "levels": rounding.levels, "opset": pool.version}
    return edit.fuse("QuantizedAveragePool", activation.levels, **attributes)


@rule(lambda: quantize(ops.Concat().named("joined")))
def quantize_before_joining(edit: Editor, joined: Value) -> Replacement:
    grid, node = grid_of(edit.result), producer_of(joined)
    if grid is None or edit.result.dtype != UINT8 or not any(map(activation_behind, node.operands)):
        return None
    parts = [edit.add("QuantizeLinear", part, *grid.as_inputs()) for part in node.operands]
    return edit.add("Concat", *parts, **node.attributes)


RULES = [
    quantize_to_unsigned,
    dequantize_from_unsigned,
    join_lookups,
    select_before_dequantizing,
    select_from_unsigned,
    tabulate_function,
    quantize_addition,
    quantize_average,
    quantize_before_joining,
]
