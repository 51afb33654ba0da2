"""Rules that say which axes an operator keeps apart, from which batch safety follows.

`rule(site, position, axis)` follows one axis of one input. It answers with the output axis (or a
tuple with one for each output) such that slice k along it is computed from slice k of that input
alone, by the same function for every k. It answers None if the operator mixes, reorders, drops
or counts the slices. Inputs whose axes lead to the same output axis are walked together, with
size 1 broadcasting; an input with no axis that leads there is read whole for every slice.

A random operator may have a rule only if it answers None whenever the node draws numbers.
"""

from collections.abc import Sequence

from tenserve_engine.ops.registry import RowsRule
from tenserve_engine.ops.site import Site, normalize_axis


def broadcasting(site: Site, position: int, axis: int) -> int:
    """Every input is aligned with the output's last axes."""
    return axis + len(site.output_shape()) - site.rank(position)


def broadcasting_only(*positions: int) -> RowsRule:
    """These inputs broadcast together, and the others are settings."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        return broadcasting(site, position, axis) if position in positions else None

    return rule


def in_element_order(site: Site, position: int, axis: int) -> None:
    """Marks operators that only change the first input's shape: the proof compares shapes."""


def first_axis(site: Site, position: int, axis: int) -> int | None:
    """Only axis 0 of the first input is kept apart, as in a convolution."""
    return 0 if position == axis == 0 else None


def batch_first(*positions: int, masks: Sequence[int] = ()) -> RowsRule:
    """Axis 0 of these inputs is the batch, as is that of a mask with all four axes."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        batched = position in positions or (position in masks and site.rank(position) == 4)
        return 0 if batched and axis == 0 else None

    return rule


def all_but_last(site: Site, position: int, axis: int) -> int | None:
    """The operator works on vectors along the first input's last axis."""
    return axis if position == 0 and axis < site.rank(0) - 1 else None


def leading_axes(*positions: int) -> RowsRule:
    """These inputs broadcast together on all but their last axes, as a dense layer's rows do."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        is_leading = position in positions and axis < site.rank(position) - 1
        return broadcasting(site, position, axis) if is_leading else None

    return rule


def all_but(attribute: str) -> RowsRule:
    """The operator keeps its rank and mixes only the axis that the attribute names."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        aligned = broadcasting(site, position, axis)
        return None if aligned == normalize_axis(site[attribute], site.rank(0)) else aligned

    return rule


def before(attribute: str) -> RowsRule:
    """The operator keeps its rank and mixes the named axis with all that follow it."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        aligned = broadcasting(site, position, axis)
        return aligned if aligned < normalize_axis(site[attribute], site.rank(0)) else None

    return rule
