"""Gathers the votes of the leaves that rows reach."""

from dataclasses import dataclass

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.budget import interruptible, reserve
from tenserve_engine.ops.ml.common import feature_rows
from tenserve_engine.ops.ml.trees.forest import Forest

AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}
"""In the order in which TreeEnsemble numbers them."""

_MAX_DENSE_CELLS_PER_VOTE = 8
_BLOCK_VOTES = 1 << 18


@dataclass(frozen=True)
class Votes:
    """One entry for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


class Ensemble:
    """Totals are float64, so that how rows fall into blocks does not show in a float32 score."""

    def __init__(self, forest: Forest, votes: Votes, target_count: int, aggregate: str) -> None:
        if aggregate not in AGGREGATES:
            raise OperatorError(f"{aggregate!r} is not one of {', '.join(AGGREGATES)}")
        if target_count < 1 or ((votes.targets < 0) | (votes.targets >= target_count)).any():
            raise OperatorError(f"a leaf votes for a target that is not one of {target_count}")
        if target_count == 1:
            # skl2onnx repeats a lone vote, relying on ONNX Runtime to count only the first.
            first = np.unique(votes.leaves, return_index=True)[1]
            votes = Votes(votes.leaves[first], votes.targets[first], votes.weights[first])
        self.forest, self.votes, self.target_count = forest, votes, target_count
        self._combine = AGGREGATES[aggregate]
        self.is_sum = self._combine is np.add
        self.divisor = max(forest.tree_count, 1) if aggregate == "AVERAGE" else 1
        counts = np.bincount(votes.leaves, minlength=forest.leaf_count)
        cells = forest.leaf_count * target_count
        self._table = None
        if self.is_sum and cells <= _MAX_DENSE_CELLS_PER_VOTE * len(votes.leaves):
            places = votes.leaves * target_count + votes.targets
            self._table = np.bincount(places, votes.weights, cells).reshape(-1, target_count)
            self._votes_per_leaf = target_count
        else:
            order = votes.leaves.argsort(kind="stable")
            self._targets, self._weights = votes.targets[order], votes.weights[order]
            self._counts, self._ends = counts, counts.cumsum()
            self._votes_per_leaf = int(counts.max(initial=1))

    def __call__(self, x: Array) -> Array:
        rows = feature_rows(x)
        reserve(len(rows) * self.target_count * 8)
        totals = np.full((len(rows), self.target_count), 0.0 if self.is_sum else np.nan)
        for block, leaves in interruptible(self.forest.leaves(rows)):
            step = max(1, _BLOCK_VOTES // (leaves.shape[1] * self._votes_per_leaf))
            for first in range(0, len(leaves), step):
                self._gather(leaves[first : first + step], totals[block])
        return totals / self.divisor if self.is_sum else np.where(np.isnan(totals), 0, totals)

    def _gather(self, leaves: Array, totals: Array) -> None:
        if self._table is not None:
            totals += self._table.take(leaves, 0).sum(0)
            return
        row_starts = np.tile(np.arange(len(totals)) * self.target_count, len(leaves))
        counts = self._counts.take(leaves).ravel()
        votes = (self._ends.take(leaves).ravel() - counts.cumsum()).repeat(counts)
        votes += np.arange(len(votes))
        places = row_starts.repeat(counts) + self._targets.take(votes)
        self._combine.at(totals.ravel(), places, self._weights.take(votes))
