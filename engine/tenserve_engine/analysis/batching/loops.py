"""Loop and Scan: facts that hold in every iteration, found by widening until they are stable."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

from tenserve_engine.analysis.batching.facts import SHARED, Batch, Fact, Refusal, Rows, Shared
from tenserve_engine.analysis.batching.joins import join, same_facts
from tenserve_engine.ir import Dim, Node, TensorType, dims, dtypes
from tenserve_engine.ops.site import Site

Body: TypeAlias = Callable[[Sequence[Fact]], list[list[Fact]]]
"""Gives the facts about a body's outputs, for each path through it."""


def follow_loop(site: Site, inputs: list[Fact], body: Body, batch: Batch) -> list[Fact]:
    node = site.node
    declared = zip(site["body"].inputs, (dtypes.INT64, dtypes.BOOL), strict=False)
    controls = [Fact(SHARED, TensorType(t, (1,) if v.rank == 1 else ())) for v, t in declared]

    def iterate(carried: Sequence[Fact]) -> list[Fact]:
        goes_on, *outputs = _single_path(node, body([*controls, *carried]))
        if not all(isinstance(fact.role, Shared) for fact in (*inputs[:2], goes_on)):
            raise Refusal.at(node, "runs as many times for all rows as their values or number say")
        return outputs

    carried, items = _invariant(node, inputs[2:], iterate, batch)
    trips = batch.some_size()
    return carried + [_stacked(node, item, 0, trips) for item in items]


def follow_scan(site: Site, inputs: list[Fact], body: Body, batch: Batch) -> list[Fact]:
    node = site.node
    if node.version < 9:
        raise Refusal.at(node, "has the form of opset 8, which pads rows to a common length")
    states = len(inputs) - site["num_scan_inputs"]
    axes = node.attributes.get("scan_input_axes") or (0,) * len(inputs)
    scanned = [_unstacked(node, f, axis) for f, axis in zip(inputs[states:], axes, strict=False)]

    def iterate(carried: Sequence[Fact]) -> list[Fact]:
        return _single_path(node, body([*carried, *(item for item, _ in scanned)]))

    carried, items = _invariant(node, inputs[:states], iterate, batch)
    axes = node.attributes.get("scan_output_axes") or (0,) * len(items)
    trips = scanned[0][1]
    return carried + [_stacked(node, f, axis, trips) for f, axis in zip(items, axes, strict=False)]


def _invariant(
    node: Node, carried: list[Fact], iterate: Callable[[Sequence[Fact]], list[Fact]], batch: Batch
) -> tuple[list[Fact], list[Fact]]:
    """The facts about the carried values in any iteration, and about what each one emits."""

    @cache
    def changing_size(slot: int, axis: int) -> Dim:
        return batch.some_size()

    # Each round gives up some knowledge for good, so this ends.
    while True:
        outputs = iterate(carried)
        widened = []
        for slot, (before, after) in enumerate(zip(carried, outputs, strict=False)):
            fact = join(before, after, partial(changing_size, slot))
            if fact is None:
                raise Refusal.at(node, "carries a value that does not keep its rows in one place")
            widened.append(fact)
        if same_facts(carried, widened):
            # What an iteration emits has the sizes that went into it, not those that come out.
            final = [_with_own_sizes(fact, batch) for fact in carried]
            return final, outputs[len(carried) :]
        carried = widened


def _with_own_sizes(fact: Fact, batch: Batch) -> Fact:
    if not isinstance(fact.type, TensorType) or fact.shape is None:
        return fact
    shape = (
        d if dims.is_determined(d) or batch.sways(d) else batch.some_size() for d in fact.shape
    )
    return replace(fact, type=TensorType(fact.type.dtype, tuple(shape)))


def _single_path(node: Node, outcomes: list[list[Fact]]) -> list[Fact]:
    if len(outcomes) > 1:
        raise Refusal.at(node, "has a body whose branches keep the rows in different places")
    return outcomes[0]


def _unstacked(node: Node, fact: Fact, axis: int) -> tuple[Fact, Dim]:
    """One slice of a scanned input, and the number of slices."""
    role, shape = fact.role, fact.shape
    if shape is None or not -len(shape) <= axis < len(shape):
        raise Refusal.at(node, "scans a value whose rank is known only at run time")
    axis %= len(shape)
    if isinstance(role, Rows) and role.axis != axis:
        role = replace(role, axis=role.axis - (role.axis > axis))
    elif not isinstance(role, Shared):
        raise Refusal.at(node, "steps through the rows of a batch one after another")
    assert isinstance(fact.type, TensorType)
    item = TensorType(fact.type.dtype, shape[:axis] + shape[axis + 1 :])
    return Fact(role, item), shape[axis]


def _stacked(node: Node, item: Fact, axis: int, trips: Dim) -> Fact:
    role, shape = item.role, item.shape
    if not isinstance(role, Rows | Shared):
        raise Refusal.at(node, "emits a value that depends on the number of rows in a batch")
    if shape is None or not -len(shape) - 1 <= axis <= len(shape):
        if isinstance(role, Rows):
            raise Refusal.at(node, "emits a value whose rank is known only at run time")
        return Fact(role, None)
    axis %= len(shape) + 1
    if isinstance(role, Rows):
        role = replace(role, axis=role.axis + (role.axis >= axis))
    assert isinstance(item.type, TensorType)
    return Fact(role, TensorType(item.type.dtype, (*shape[:axis], trips, *shape[axis:])))
