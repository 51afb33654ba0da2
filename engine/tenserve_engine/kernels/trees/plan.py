"""The kernel for tree ensembles that compare float32 features and sum their votes."""

from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, Region
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import INT32
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.partition import CACHED_ELEMENTS, even_share, wanted_tasks
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import Layout, layout_of, steps_over
from tenserve_engine.kernels.trees.job import FLOAT64, TREES_AT_ONCE, VOTE, ForestJob
from tenserve_engine.ops.ml.common import feature_rows
from tenserve_engine.ops.ml.trees.ensemble import Votes
from tenserve_engine.ops.ml.trees.forest import Comparisons
from tenserve_engine.ops.ml.trees.operators import TreeOperator
from tenserve_engine.ops.registry import ML

# The kernel numbers nodes and votes in int32, four to a node.
_MOST_ENTRIES = 2**29 - 1
_COST_PER_LEVEL = 24
_MOST_TASK_ROWS = 256


@kernel("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML)
def tree_ensemble(site: KernelSite) -> Kernel | Decline:
    operator = site.numpy_function
    assert isinstance(operator, TreeOperator)
    ensemble, forest = operator.ensemble, operator.ensemble.forest
    trees = forest.comparisons()
    if trees is None:
        return Decline("a branch is not an ordering of float32 features")
    if not ensemble.is_sum or not forest.tree_count:
        return Decline("it has no trees, or does not sum or average their votes")
    counts = len(trees.columns), len(ensemble.votes.leaves), trees.features.max(initial=0)
    if max(counts) > _MOST_ENTRIES:
        return Decline("it has too many nodes or votes to number in 32 bits")
    first_leaf = len(trees.columns) - forest.leaf_count
    tables = _node_tables(trees, first_leaf) | _vote_tables(ensemble.votes, forest.leaf_count)
    sizes = len(trees.features), forest.tree_count, trees.depth, first_leaf, ensemble.target_count
    code, base = site.link(VOTE), operator.base

    def vote(launcher: Launcher, x: Array) -> Array:
        rows = feature_rows(x)
        forest.require_features(rows)
        scores = launcher.empty((len(rows), ensemble.target_count))
        if len(rows):
            job = _job(launcher.threads, layout_of(rows), *sizes, ensemble.divisor)
            launcher.launch(code, job, x=rows, scores=scores, base=base, **tables)
        return scores

    return Kernel(vote, site.node.inputs, finish=operator.outputs)


def _node_tables(trees: Comparisons, first_leaf: int) -> dict[str, Array]:
    nodes = np.empty((len(trees.columns), 4), np.int32)
    nodes[:, 0], nodes[:, 1] = trees.columns, trees.thresholds.view(np.int32)
    nodes[:, 2:] = 4 * (trees.children - first_leaf)
    roots = np.zeros(round_up(len(trees.roots), TREES_AT_ONCE), np.int32)
    roots[: len(trees.roots)] = 4 * (trees.roots - first_leaf)
    features = trees.features.astype(np.int32)
    return {"features": features, "signs": trees.signs, "nodes": nodes, "roots": roots}


def _vote_tables(votes: Votes, leaf_count: int) -> dict[str, Array]:
    counted = np.flatnonzero(votes.weights)
    order = counted[votes.leaves[counted].argsort(kind="stable")]
    firsts = votes.leaves[order].searchsorted(np.arange(leaf_count + 1))
    return {
        "first_votes": firsts.astype(np.int32),
        "targets": votes.targets[order].astype(np.int32),
        "weights": votes.weights[order],
    }


@lru_cache(maxsize=JOBS_KEPT)
def _job(
    threads: int,
    x: Layout,
    columns: int,
    trees: int,
    depth: int,
    first_leaf: int,
    targets: int,
    divisor: int,
) -> ForestJob:
    rows, (row_stride, feature_stride) = x[0][0], steps_over(x[0], x)
    cost = rows * trees * (depth + 1) * _COST_PER_LEVEL
    fitting = min(_MOST_TASK_ROWS, CACHED_ELEMENTS // 4 // max(columns, targets, 1))
    # Every task reads all the trees, so there are no more than the threads need.
    shares = min(threads, wanted_tasks(cost, threads))
    task_rows = even_share(rows, min(fitting, ceil_divide(rows, shares)))
    return ForestJob(
        tasks=ceil_divide(rows, task_rows),
        cost=cost,
        compared=Region(task_rows * columns + 1),
        reached=Region(TREES_AT_ONCE, INT32),
        rows=rows,
        row_stride=row_stride,
        feature_stride=feature_stride,
        columns=columns,
        trees=trees,
        first_leaf=first_leaf,
        targets=targets,
        divisor=divisor,
        totals=Region(task_rows * targets, FLOAT64),
        task_rows=task_rows,
    )
