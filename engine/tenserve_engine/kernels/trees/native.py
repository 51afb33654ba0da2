"""Sends rows down decision trees, and sums the votes of the leaves that they reach."""

import operator
from functools import reduce

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Doubles, Floats, Int32s, as_doubles, as_int32s
from tenserve_engine.device.jit.tracing import FLOAT, INT32, Term, Variable, repeated, traced
from tenserve_engine.kernels.trees.job import TREES_AT_ONCE, VOTE, ForestJob

_COLUMN, _THRESHOLD, _CHILDREN, _NODE_SIZE = 0, 1, 2, 4


@traced
def _descend(leaves: Term, roots: Term, columns: Term, reached: Term) -> None:
    """Walk one row down several trees.

    A node is named by its offset from the first leaf, so a branch is negative.
    """
    walkers = [Variable(roots[tree]) for tree in range(TREES_AT_ONCE)]
    with repeated(lambda: reduce(operator.or_, (walker.now for walker in walkers)) < 0):
        for walker in walkers:
            node = leaves + walker.now
            passes = columns[node[_COLUMN]] >= node[_THRESHOLD].bits_as(FLOAT)
            walker.now = (node + _CHILDREN)[passes.converted("zext", INT32)]
    for tree, walker in enumerate(walkers):
        reached[tree] = walker.now


@implements(VOTE)
def vote(
    job: ForestJob,
    task: int,
    scratch: Floats,
    x: Floats,
    features: Int32s,
    signs: Floats,
    nodes: Int32s,
    roots: Int32s,
    first_votes: Int32s,
    targets: Int32s,
    weights: Doubles,
    base: Doubles,
    scores: Floats,
) -> None:
    """The votes of a leaf run from its entry in `first_votes` to the next leaf's."""
    first = task * job.task_rows
    rows = min(job.task_rows, job.rows - first)
    reached, columns = as_int32s(scratch + job.reached), scratch + job.compared
    for row in range(rows):
        source = x + (first + row) * job.row_stride
        for column in range(job.columns):
            feature = source[features[column] * job.feature_stride]
            columns[row * job.columns + column] = feature * signs[column]
    totals = as_doubles(scratch + job.totals)
    for index in range(rows * job.targets):
        totals[index] = 0.0
    leaves = nodes + job.first_leaf * _NODE_SIZE
    for tree in range(0, job.trees, TREES_AT_ONCE):
        for row in range(rows):
            _descend(leaves, roots + tree, columns + row * job.columns, reached)
            own = totals + row * job.targets
            for walker in range(min(TREES_AT_ONCE, job.trees - tree)):
                leaf = reached[walker] // _NODE_SIZE
                for index in range(first_votes[leaf], first_votes[leaf + 1]):
                    own[targets[index]] += weights[index]
    for row in range(rows):
        own, out = totals + row * job.targets, scores + (first + row) * job.targets
        for target in range(job.targets):
            out[target] = own[target] / job.divisor + base[target]
