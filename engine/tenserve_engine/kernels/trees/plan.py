"""The kernel for tree ensembles that compare float32 features and sum their votes."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import TREES_AT_ONCE, ForestJob
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Layout, steps_over
from tenserve_engine.kernels.partition import CACHED_ELEMENTS, even_share, wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.ml.common import feature_rows
from tenserve_engine.ops.ml.trees.ensemble import Votes
from tenserve_engine.ops.ml.trees.forest import Comparisons
from tenserve_engine.ops.ml.trees.operators import TreeOperator
from tenserve_engine.ops.registry import ML

_FLOAT64 = np.dtype(np.float64)
# The kernel numbers nodes and votes in int32, four to a node.
_MOST_ENTRIES = 2**29 - 1
_COST_PER_LEVEL = 24
_MOST_TASK_ROWS = 256


@kernel("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML)
def tree_ensemble(request: Request) -> Kernel | None:
    operator = request.numpy_function
    if not isinstance(operator, TreeOperator) or request.node.operands[0].dtype != FLOAT32:
        return None
    ensemble, forest = operator.ensemble, operator.ensemble.forest
    trees = forest.comparisons()
    if trees is None or not ensemble.is_sum or not forest.tree_count:
        return None
    counts = len(trees.columns), len(ensemble.votes.leaves), trees.features.max(initial=0)
    if max(counts) > _MOST_ENTRIES:
        return None
    first_leaf = len(trees.columns) - forest.leaf_count
    tables = *_node_tables(trees, first_leaf), *_vote_tables(ensemble.votes, forest.leaf_count)
    sizes = len(trees.features), forest.tree_count, trees.depth, first_leaf, ensemble.target_count
    code = request.code("kernels.trees.native.vote")

    def predict(x: Array) -> Array | tuple[Array, Array]:
        rows = feature_rows(x)
        forest.require_features(rows)
        workspace = current.get()
        totals = workspace.empty((len(rows), ensemble.target_count), _FLOAT64)
        if len(rows):
            job = _job(workspace.threads, (rows.shape, rows.strides), *sizes)
            workspace.launch(code, job, rows, *tables, totals)
        workspace.settle()
        return operator.outputs(totals / ensemble.divisor, FLOAT32)

    return Kernel(predict, request.node.inputs, request.node.inputs)


def _node_tables(trees: Comparisons, first_leaf: int) -> tuple[Array, ...]:
    nodes = np.empty((len(trees.columns), 4), np.int32)
    nodes[:, 0], nodes[:, 1] = trees.columns, trees.thresholds.view(np.int32)
    nodes[:, 2:] = 4 * (trees.children - first_leaf)
    roots = np.zeros(round_up(len(trees.roots), TREES_AT_ONCE), np.int32)
    roots[: len(trees.roots)] = 4 * (trees.roots - first_leaf)
    return trees.features.astype(np.int32), trees.signs, nodes, roots


def _vote_tables(votes: Votes, leaf_count: int) -> tuple[Array, ...]:
    counted = np.flatnonzero(votes.weights)
    order = counted[votes.leaves[counted].argsort(kind="stable")]
    firsts = votes.leaves[order].searchsorted(np.arange(leaf_count + 1))
    return firsts.astype(np.int32), votes.targets[order].astype(np.int32), votes.weights[order]


@lru_cache(maxsize=PLANS_KEPT)
def _job(
    threads: int, x: Layout, columns: int, trees: int, depth: int, first_leaf: int, targets: int
) -> ForestJob:
    rows, (row_stride, feature_stride) = x[0][0], steps_over(x[0], x)
    cost = rows * trees * (depth + 1) * _COST_PER_LEVEL
    fitting = min(_MOST_TASK_ROWS, CACHED_ELEMENTS // 4 // max(columns, 1))
    # Every task reads all the trees, so there are no more than the threads need.
    shares = min(threads, wanted_tasks(cost, threads))
    task_rows = even_share(rows, min(fitting, ceil_divide(rows, shares)))
    return ForestJob(
        tasks=ceil_divide(rows, task_rows),
        cost=cost,
        scratch=TREES_AT_ONCE + task_rows * columns + 1,
        rows=rows,
        row_stride=row_stride,
        feature_stride=feature_stride,
        columns=columns,
        trees=trees,
        first_leaf=first_leaf,
        targets=targets,
        task_rows=task_rows,
    )
