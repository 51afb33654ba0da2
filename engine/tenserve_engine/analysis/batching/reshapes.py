"""Where the rows are after an operator that changes a shape and leaves the elements in order."""

from collections.abc import Sequence

from tenserve_engine.analysis.batching.facts import Batch, Refusal, Rows
from tenserve_engine.ir import Dim, Expr, Shape, TensorType, dims
from tenserve_engine.ops.site import Site


def follow_reshape(site: Site, rows: Rows, batch: Batch) -> Rows:
    """Rows stay whole if as many elements come before the batch, or after it, as did before."""
    output = site.node.outputs[0]
    if output.shape is None and site.node.op_type == "Squeeze":
        raise Refusal.at(site.node, "drops the batch axis when there is only one row")
    source = site.shape(0)
    axis, per_row, target = _target(site, batch)
    output.type = TensorType(output.dtype, target)

    source_outer = 1 if rows.outer is None else rows.outer
    leading = dims.product(source[: rows.axis]) * source_outer
    outer = _quotient(leading, dims.product(target[:axis]))
    if outer is not None and _quotient(per_row, outer) is not None:
        uniform = rows.outer is None and outer == 1 and target[axis] == source[rows.axis]
        return Rows(axis, None if uniform else outer)

    trailing = _quotient(dims.product(source[rows.axis :]), batch.size * source_outer)
    inner = _quotient(trailing, dims.product(target[axis + 1 :]))
    outer = _quotient(per_row, inner)
    if outer is None:
        raise Refusal.at(site.node, "moves elements from one row of a batch to another")
    return Rows(axis, outer)


def _target(site: Site, batch: Batch) -> tuple[int, Dim, Shape]:
    """The output's batch axis, its size for each row, and a shape with the batch nowhere else."""
    source, target = site.shape(0), list(site.output_shape())
    swayed = {axis: batch.per_row(size) for axis, size in enumerate(target) if batch.sways(size)}
    multiples = [(axis, per_row) for axis, per_row in swayed.items() if per_row is not None]
    if not multiples and _may_keep_shape(source, target, batch):
        pairs = zip(source[1:], target[1:], strict=True)
        batch.conditions += [(a, b) for a, b in pairs if a != b]
        return 0, 1, source
    if len(multiples) != 1 or len(swayed) > 2:
        raise Refusal.at(site.node, "reshapes a batch so that no axis follows the number of rows")
    for axis in swayed.keys() - dict(multiples):
        # The total and the other sizes are both multiples of the batch, so it cancels here.
        others = dims.product(target[:axis] + target[axis + 1 :]) // batch.size
        size = dims.product(source) // batch.size // others
        target[axis] = batch.some_size() if batch.sways(size) else size
    return *multiples[0], tuple(target)


def _may_keep_shape(source: Shape, target: Sequence[Dim], batch: Batch) -> bool:
    """`x.view(-1, length, width)`, where the exporter took the length from another input."""
    if len(source) != len(target) or source[0] != batch.size or batch.sways(*target[1:]):
        return False
    return batch.sways(target[0]) and all(
        a == b or (isinstance(a, Expr) and isinstance(b, Expr) and dims.is_determined(a, b))
        for a, b in zip(source[1:], target[1:], strict=True)
    )


def _quotient(whole: Dim | None, part: Dim | None) -> Dim | None:
    """`whole / part`, if that is certain to be a whole number."""
    if whole is None or part is None:
        return None
    if part == 1:
        return whole
    quotient = whole // part
    return quotient if quotient * part == whole else None
