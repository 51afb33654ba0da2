"""Moves a `Gather` of one token above the work that keeps tokens apart.

A classifier reads only the first token of its last layer, so most of that layer need not compute
the others.
"""

from collections import Counter

from tenserve_engine.analysis.shapes import site_of
from tenserve_engine.ir import Node, Value
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.patterns import ops
from tenserve_engine.passes.queries import integers, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_Axes = dict[Value, int]
"""Values, each with the axis along which it holds tokens."""


@rule(lambda x, index: ops.Gather(x, index))
def gather_early(edit: Editor, x: Value, index: Value) -> Replacement:
    if index.constant is None or index.constant.shape not in ((), (1,)) or not x.shape:
        return None
    axis = edit.attributes(edit.result)["axis"] % len(x.shape)
    region = _region(edit, x, axis)
    if x.shape[axis] == 1 or not any(_is_dense(producer_of(value)) for value in region):
        return None

    position, narrowed = integers(index.constant.item()), {}
    for value, operands in reversed(region.items()):
        for operand, own_axis in operands.items():
            if operand not in narrowed:
                narrowed[operand] = edit.add("Gather", operand, position, axis=own_axis)
        node = producer_of(value)
        inputs = [narrowed[v] if v in operands else v for v in node.inputs]
        narrowed[value] = edit.move(node, inputs)
    return narrowed[x] if index.rank else edit.add("Squeeze", narrowed[x], integers(axis))


def _is_dense(node: Node) -> bool:
    return node.domain == FUSED and node.op_type.endswith("Linear")


def _region(edit: Editor, result: Value, axis: int) -> dict[Value, _Axes]:
    """The values of which only one token is needed, readers first, with their operands' axes."""
    region: dict[Value, _Axes] = {}
    axes, readers = {result: axis}, Counter([result])
    ready = [result] if edit.readers(result) == 1 else []
    while ready:
        value = ready.pop()
        operands = _token_axes(edit, value, axes[value])
        if not operands or any(axes.get(v, own) != own for v, own in operands.items()):
            continue
        region[value] = operands
        axes |= operands
        readers.update(operands.keys())
        ready += [v for v in operands if readers[v] == edit.readers(v)]
    return region


def _token_axes(edit: Editor, value: Value, axis: int) -> _Axes | None:
    """Where the operands hold the tokens of `value`, if each of those comes from its own alone.

    Only fused operators and conversions are followed, since others may also be told their sizes.
    """
    node = value.producer
    if node is None or len(node.outputs) > 1 or not value.shape:
        return None
    rows = edit.operators[node].rows
    if rows is None or not (node.domain == FUSED or node.op_type.endswith("uantizeLinear")):
        return None
    site = site_of(node, edit.operators)
    found: _Axes = {}
    for position, operand in enumerate(node.inputs):
        if operand is None:
            continue
        if operand.shape is None or node.inputs.count(operand) > 1:
            return None
        own = [a for a in range(len(operand.shape)) if rows(site, position, a) == axis]
        sizes = [operand.shape[a] for a in own]
        if operand.constant is None and sizes == [value.shape[axis]]:
            found[operand] = own[0]
        elif sizes != [1] and (sizes or operand.constant is None):
            return None
    return found


RULES = [gather_early]
