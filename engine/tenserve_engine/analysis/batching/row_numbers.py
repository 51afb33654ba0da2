"""`x[arange(batch), ...]`: the indexing by which exporters make each row read its own data.

Row numbers are not rows, since the third row of a batch is the first of its own request. They
may be reshaped, scaled and shifted until a gather from a batched tensor cancels them out.
"""

from dataclasses import replace

import numpy as np

from tenserve_engine.analysis.batching.facts import (
    Mixed,
    Role,
    RowNumbers,
    Rows,
    Shared,
)
from tenserve_engine.analysis.batching.transfer import Transfer
from tenserve_engine.ir import Value, dims, dtypes
from tenserve_engine.ops.batch_rules import in_element_order
from tenserve_engine.ops.site import normalize_axis

# These make no negative number out of a first input that has none.
_MOVES_ELEMENTS = frozenset({"Expand", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"})
_MAX_SIGN_DEPTH = 8


def numbers_the_rows(step: Transfer) -> bool:
    """Whether the node is `Range(0, batch, 1)`."""
    if step.operator.name != "Range" or not _holds_indices(step.site.node.outputs[0]):
        return False
    return [step.site.dims(p) for p in range(3)] == [(0,), (step.batch.size,), (1,)]


def follow_row_numbers(step: Transfer) -> Role:
    """The role of the output of a node that reads row numbers."""
    numbered = [(p, role) for p, role in enumerate(step.roles) if isinstance(role, RowNumbers)]
    role = _follow(step, *numbered[0]) if len(numbered) == 1 else None
    if role is not None:
        return role
    refusal = step.refusal("gives a result that depends on each row's place in the batch")
    # PyTorch takes the maximum of its indices only to learn the shape that they broadcast to.
    return Mixed(str(refusal), step.operator.name == "Max" and isinstance(_layout(step), Rows))


def _layout(step: Transfer) -> Role:
    """Where the rows would be in the output if the row numbers were ordinary rows."""
    roles = [Rows(role.axis) if isinstance(role, RowNumbers) else role for role in step.roles]
    return replace(step, roles=roles).output_roles()[0]


def _follow(step: Transfer, position: int, numbers: RowNumbers) -> Rows | RowNumbers | None:
    if step.operator.name == "GatherND":
        return _gathered_by_tuple(step, numbers) if position == 1 else None
    if numbers.in_tuples:
        return None
    if step.operator.name == "Gather":
        return _gathered_by_offset(step, numbers) if position == 1 else None

    changed = _changed(step, position, numbers)
    if changed is None:
        return None
    layout = _layout(step)
    if isinstance(layout, Rows) and step.site.output_shape()[layout.axis] == step.batch.size:
        return replace(changed, axis=layout.axis)
    return None


def _changed(step: Transfer, position: int, numbers: RowNumbers) -> RowNumbers | None:
    """What the node does to the numbers themselves, wherever it puts them."""
    site, name = step.site, step.operator.name
    if not _holds_indices(site.node.outputs[0]):
        return None
    if position == 0 and (name in ("Cast", "Expand") or step.operator.rows is in_element_order):
        return numbers
    if position == 0 and name == "Concat" and numbers == RowNumbers(numbers.axis):
        on_last_axis = normalize_axis(site["axis"], site.rank(0)) == site.rank(0) - 1
        return replace(numbers, in_tuples=True) if on_last_axis and site.shape(0)[-1] == 1 else None
    if name in ("Add", "Mul") and isinstance(step.roles[1 - position], Shared):
        other = 1 - position
        if name == "Add" and _is_nonnegative(site.value(other), _MAX_SIGN_DEPTH):
            return replace(numbers, shifted=True)
        if name == "Mul" and not numbers.shifted and len(factors := set(site.dims(other))) == 1:
            return replace(numbers, stride=numbers.stride * factors.pop())
    return None


def _gathered_by_tuple(step: Transfer, numbers: RowNumbers) -> Rows | None:
    site = step.site
    plain = numbers == RowNumbers(numbers.axis) and site.shape(1)[-1] == 1
    if not (plain or numbers.in_tuples) or site["batch_dims"]:
        return None
    data = step.roles[0]
    if isinstance(data, Rows) and data.axis == 0 and site.shape(0)[0] == step.batch.size:
        return Rows(numbers.axis)
    return None


def _gathered_by_offset(step: Transfer, numbers: RowNumbers) -> Rows | None:
    """The role of a Gather from flattened rows, at `row * stride + offset`.

    An offset past the end of a row would read the next one, but the last row has none. So the
    merged run fails in that case, as each request does alone.
    """
    site = step.site
    axis = normalize_axis(site["axis"], site.rank(0))
    if step.roles[0] == Rows(axis) and site.shape(0)[axis] == step.batch.size * numbers.stride:
        return Rows(axis + numbers.axis)
    return None


def _is_nonnegative(value: Value, depth: int) -> bool:
    """True only where that is certain."""
    known = value.contents
    if known is not None:
        if known.dtype == object:
            return all(map(dims.is_nonnegative, known.flat))
        return bool(np.all(known >= 0))
    node = value.producer
    if node is None or node.domain or depth == 0:
        return False
    operands = node.operands
    if node.op_type == "Range":
        operands = [operands[0], operands[2]]
    elif node.op_type in _MOVES_ELEMENTS or (
        node.op_type == "Cast" and value.dtype == dtypes.INT64
    ):
        operands = operands[:1]
    elif node.op_type != "Add":
        return False
    return all(_is_nonnegative(operand, depth - 1) for operand in operands)


def _holds_indices(value: Value) -> bool:
    return value.dtype is not None and value.dtype in (dtypes.INT32, dtypes.INT64)
