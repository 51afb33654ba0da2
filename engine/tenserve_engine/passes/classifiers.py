"""Shortens the nodes that scikit-learn's converter puts at the end of a classifier."""

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Value
from tenserve_engine.ir.dtypes import INT32, INT64
from tenserve_engine.ops.registry import ML
from tenserve_engine.passes.patterns import Pattern, fused, kind_of, ml, ops
from tenserve_engine.passes.queries import is_float32, listed
from tenserve_engine.passes.rewriter import Editor, Replacement, rule


def _chosen_label(scores: Pattern, labels: Pattern, target: Pattern) -> Pattern:
    return ops.Reshape(ml.ArrayFeatureExtractor(labels, ops.ArgMax(scores).named("best")), target)


@rule(_chosen_label)
def fuse_best_label(
    edit: Editor, scores: Value, labels: Value, target: Value, best: Value
) -> Replacement:
    search = edit.attributes(best)
    if listed(target) != [-1] or search["axis"] not in (1, -1) or search["select_last_index"]:
        return None
    if labels.constant is None or labels.rank != 1 or not labels.constant.size:
        return None
    if not is_float32(scores) or (scores.shape or ())[1:] != labels.shape:
        return Decline("choosing a label needs float32 scores with one column for each label")
    return edit.fuse("BestLabel", scores, labels)


@rule(lambda scores, labels: ops.Cast(fused.BestLabel(scores, labels)))
def widen_labels(edit: Editor, scores: Value, labels: Value) -> Replacement:
    if labels.constant is None or (labels.dtype, edit.result.dtype) != (INT32, INT64):
        return None
    return edit.fuse("BestLabel", scores, Value.of(labels.constant.astype(INT64)))


@rule(lambda x: ml.Normalizer(x))
def drop_normalizing_of_softmax(edit: Editor, x: Value) -> Replacement:
    """A logistic regression's probabilities already sum to 1, but for rounding."""
    if x.producer is None or kind_of(x.producer) != (ML, "LinearClassifier"):
        return None
    own = edit.attributes(x)
    has_softmax = own["post_transform"] == "SOFTMAX" and len(own["intercepts"]) > 1
    is_scores = x in x.producer.outputs[1:]
    return x if is_scores and has_softmax and edit.attributes(edit.result)["norm"] == "L1" else None


RULES = [fuse_best_label, widen_labels, drop_normalizing_of_softmax]
