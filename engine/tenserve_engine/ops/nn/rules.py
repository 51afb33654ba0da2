"""Rules that several families of neural network operators share."""

from collections.abc import Sequence

from tenserve_engine.ops.registry import RowsRule
from tenserve_engine.ops.site import Site


def batch_first(*positions: int, masks: Sequence[int] = ()) -> RowsRule:
    """Axis 0 of these inputs is the batch, as is that of a mask with all four axes."""

    def rule(site: Site, position: int, axis: int) -> int | None:
        batched = position in positions or (position in masks and site.rank(position) == 4)
        return 0 if batched and axis == 0 else None

    return rule
