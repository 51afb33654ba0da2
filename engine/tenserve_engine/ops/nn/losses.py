"""Classification losses."""

from typing import Literal

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.nn.softmax import log_softmax
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import require_min_rank, require_shape, require_within
from tenserve_engine.ops.tensor.precision import widened


def _loss_shapes(site: Site) -> list[PartialShape | None]:
    return [site.shape(1) if site["reduction"] == "none" else (), site.shape(0)]


def _loss_rows(site: Site, position: int, axis: int) -> int | None:
    return 0 if site["reduction"] == "none" and position < 2 and axis == 0 else None


@op("NegativeLogLikelihoodLoss", since=12, shape=_loss_shapes, rows=_loss_rows)
def negative_log_likelihood(
    x: Array,
    target: Array,
    class_weights: Array | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> Array:
    require_min_rank(x, 2)
    require_shape("the target", target, len(x), *x.shape[2:])
    counted = (
        np.not_equal(target, ignore_index)
        if ignore_index is not None
        else np.ones(target.shape, bool)
    )
    classes = np.where(counted, target, 0)
    require_within("the target", classes, 0, x.shape[1] - 1)
    picked = widened(np.take_along_axis(x, classes[:, None], 1)[:, 0])
    weights = counted.astype(picked.dtype)
    if class_weights is not None:
        require_shape("the weight", class_weights, x.shape[1])
        weights *= widened(class_weights)[classes]
    losses = np.where(counted, -picked * weights, 0)
    if reduction == "none":
        return losses.astype(x.dtype, copy=False)
    return np.asarray(losses.sum() / (weights.sum() if reduction == "mean" else 1), x.dtype)


@op("SoftmaxCrossEntropyLoss", since=12, shape=_loss_shapes, rows=_loss_rows)
def softmax_cross_entropy(
    scores: Array,
    labels: Array,
    class_weights: Array | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> tuple[Array, Array]:
    logs = log_softmax(widened(scores), axis=1)
    loss = negative_log_likelihood(
        logs, labels, class_weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss.astype(scores.dtype, copy=False), logs.astype(scores.dtype, copy=False)
