"""Sequences of tensors that all hold the rows on the same axis, as `unbind` and `chunk` make."""

from dataclasses import replace

from tenserve_engine.analysis.batching.facts import SHARED, Role, Rows
from tenserve_engine.analysis.batching.transfer import MIXES, Transfer
from tenserve_engine.ir import SequenceType, Shape, TensorType, Value
from tenserve_engine.ops.site import Unknown, normalize_axis

SEQUENCE_OPERATORS = frozenset(
    {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceLength", "SplitToSequence"}
)


def follow_sequence(step: Transfer) -> Role:
    site, name = step.site, step.operator.name
    rows, *others = step.roles
    alike = name == "SequenceConstruct"
    if not isinstance(rows, Rows) or any(role != (rows if alike else SHARED) for role in others):
        raise step.refusal(MIXES)
    source = _item_shape(site.value(0))
    if name == "SequenceLength":
        return SHARED

    target, axis = _item_shape(site.node.outputs[0]), rows.axis
    if name in ("ConcatFromSequence", "SplitToSequence"):
        along = normalize_axis(site["axis"], max(len(source), len(target)))
        if along == axis and len(target) <= len(source):
            raise step.refusal(MIXES)
        if along <= axis:
            axis += len(target) - len(source)
    if target[axis] != source[rows.axis]:
        raise step.refusal(MIXES)
    step.batch.settle(target)
    return replace(rows, axis=axis)


def _item_shape(value: Value) -> Shape:
    item = value.type.element if isinstance(value.type, SequenceType) else value.type
    if not isinstance(item, TensorType) or item.shape is None:
        raise Unknown
    return item.shape
