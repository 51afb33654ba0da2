"""A classifier's choice of label."""

from tenserve_engine.ir import Array
from tenserve_engine.ops.batch_rules import first_axis
from tenserve_engine.ops.registry import FUSED, op


@op(
    "BestLabel",
    domain=FUSED,
    shape=lambda site: site.shape(0)[:1],
    dtype=lambda site: site.dtype(1),
    rows=first_axis,
)
def best_label(scores: Array, labels: Array, /) -> Array:
    """The label of the highest score in each row of a matrix, which has a column for each."""
    chosen: Array = labels.take(scores.argmax(1))
    return chosen
