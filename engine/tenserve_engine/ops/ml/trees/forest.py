"""Finds the leaves that rows reach, one level of many trees at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dtypes

# A block's temporaries stay in cache, and so do its trees when there are many rows.
_BLOCK_PAIRS = 1 << 14
_BLOCK_ROWS = 1 << 10
_BLOCK_FEATURES = 1 << 19
_LEVELS_BETWEEN_CHECKS = 4


class Mode(IntEnum):
    """A branch's test, as TreeEnsemble numbers them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """One entry for each branch. As children, branches are numbered from 0 and leaves follow."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array


class Comparisons(NamedTuple):
    """A row goes from a node to its second child if `±feature >= threshold`, else to its first."""

    features: Array
    signs: Array
    """With `features`, one for each column."""
    columns: Array
    thresholds: Array
    children: Array
    """With `columns` and `thresholds`, one for each branch and then for each leaf."""
    roots: Array
    depth: int


class Forest:
    """Every comparison is rewritten as `column >= threshold`, which NaN fails.

    A column is a feature or its negation, whichever makes failing lead to the child that NaN
    belongs to. Nodes are held as twice their number, so that adding the outcome of the test gives
    the place of the next node in `_children`. A leaf leads to itself.
    """

    def __init__(
        self,
        branches: Branches,
        leaf_count: int,
        roots: Array,
        members: tuple[Array, Array] | None = None,
    ) -> None:
        """`members` pairs the number of a BRANCH_MEMBER branch with each value of its set."""
        modes, count = branches.modes, len(branches.modes)
        if count and branches.features.min() < 0:
            raise OperatorError(f"{branches.features.min()} is not the number of a feature")
        self._depth = _depth(branches.if_true, branches.if_false)
        self.tree_count, self.leaf_count = len(roots), leaf_count
        self._roots, self._first_leaf = 2 * roots, 2 * count
        self._width = int(branches.features.max(initial=-1)) + 1

        def table(of_branches: Array, of_leaves: float) -> Array:
            filler = np.full(leaf_count, of_leaves, of_branches.dtype)
            return np.concatenate([of_branches, filler]).repeat(2)

        nan_is_true = branches.missing_is_true | (modes == Mode.BRANCH_NEQ)
        children = np.arange(count + leaf_count).repeat(2)
        children[0 : 2 * count : 2] = np.where(nan_is_true, branches.if_true, branches.if_false)
        children[1 : 2 * count : 2] = np.where(nan_is_true, branches.if_false, branches.if_true)
        self._children = 2 * children

        negated, thresholds = _as_lower_bounds(modes, branches.thresholds, nan_is_true)
        keys, columns = np.unique(2 * branches.features + negated, return_inverse=True)
        self._features, self._signs = keys // 2, np.where(keys % 2, -1, 1).astype(np.float32)
        self._columns = table(columns, 0)
        self._thresholds: dict[DType, Array] = {
            bounds.dtype: table(bounds, np.nan) for bounds in (thresholds, _rounded_up(thresholds))
        }

        self._sets = None
        if (by_set := modes >= Mode.BRANCH_EQ).any():
            single = np.flatnonzero(by_set & (modes != Mode.BRANCH_MEMBER))
            owners, values = members or (single[:0], branches.thresholds[:0])
            owners = np.append(owners, single)
            values = np.append(values, branches.thresholds[single])
            inverted = nan_is_true & (modes != Mode.BRANCH_NEQ)
            self._sets = _Sets(table(by_set, False), table(inverted, False), 2 * owners, values)

    def require_features(self, x: Array) -> None:
        if x.shape[1] < self._width:
            raise OperatorError(f"each row needs {self._width} features, but has {x.shape[1]}")

    def comparisons(self) -> Comparisons | None:
        """The forest for float32 rows, unless it tests for equality or membership."""
        if self._sets:
            return None
        thresholds = self._thresholds[dtypes.FLOAT32][::2]
        nodes = self._columns[::2], thresholds, self._children.reshape(-1, 2) // 2
        return Comparisons(self._features, self._signs, *nodes, self._roots // 2, self._depth)

    def leaves(self, x: Array) -> Iterator[tuple[slice, Array]]:
        """Blocks of rows, each with the leaves that they reach in some trees, as [tree, row]."""
        self.require_features(x)
        dtype = x.dtype if x.dtype in self._thresholds else dtypes.FLOAT32
        row_step = max(1, min(_BLOCK_ROWS, _BLOCK_FEATURES // max(len(self._features), 1)))
        for start in range(0, len(x), row_step):
            rows = slice(start, start + row_step)
            columns = x[rows].take(self._features, 1).astype(dtype, copy=False) * self._signs
            tree_step = _BLOCK_PAIRS // len(columns)
            for first in range(0, len(self._roots), tree_step):
                yield rows, self._descend(columns, self._roots[first : first + tree_step])

    def _descend(self, columns: Array, roots: Array) -> Array:
        count, width = columns.shape
        values, thresholds = columns.ravel(), self._thresholds[columns.dtype]
        nodes = roots.repeat(count)
        starts = None if count == 1 else np.tile(np.arange(count) * width, len(roots))
        reached, walking = np.empty_like(nodes), np.arange(len(nodes))
        for level in range(1, self._depth + 1):
            places = self._columns.take(nodes)
            if starts is not None:
                places += starts
            value = values.take(places)
            passed = value >= thresholds.take(nodes)
            if self._sets:
                self._sets.decide(nodes, value, passed)
            nodes += passed
            nodes = self._children.take(nodes)
            if level % _LEVELS_BETWEEN_CHECKS == 0 and level < self._depth - 1:
                going = np.flatnonzero(nodes < self._first_leaf)
                if 4 * len(going) <= 3 * len(nodes):
                    reached[walking] = nodes
                    walking, nodes = walking.take(going), nodes.take(going)
                    starts = None if starts is None else starts.take(going)
                    if not len(going):
                        break
        reached[walking] = nodes
        leaves: Array = (reached - self._first_leaf) >> 1
        return leaves.reshape(len(roots), count)


class _Sets:
    """The tests of equality and membership, as one sorted table of (node, value) pairs."""

    def __init__(self, applies: Array, inverted: Array, nodes: Array, values: Array) -> None:
        self._applies, self._inverted = applies, inverted
        self._pairs = np.sort(np.append(_pairs(nodes, values)[~np.isnan(values)], np.inf))

    def decide(self, nodes: Array, values: Array, passed: Array) -> None:
        places = np.flatnonzero(self._applies.take(nodes))
        nodes, values = nodes.take(places), values.take(places)
        wanted = _pairs(nodes, values)
        found = self._pairs.take(self._pairs.searchsorted(wanted), mode="clip") == wanted
        passed[places] = (found != self._inverted.take(nodes)) & ~np.isnan(values)


def _pairs(nodes: Array, values: Array) -> Array:
    """Complex numbers sort by their first part and then by their second."""
    pairs = nodes.astype(np.complex128)
    pairs.imag = values
    return pairs


def _as_lower_bounds(modes: Array, thresholds: Array, inverted: Array) -> tuple[Array, Array]:
    """Each comparison, or its opposite, as `±x >= bound`: whether x is negated, and the bound."""
    negated = ((modes <= Mode.BRANCH_LT) != inverted) & (modes < Mode.BRANCH_EQ)
    strict = ((modes == Mode.BRANCH_LT) | (modes == Mode.BRANCH_GT)) != inverted
    bounds = np.where(negated, -thresholds, thresholds)
    with np.errstate(all="ignore"):
        above = np.where(bounds == np.inf, np.nan, np.nextafter(bounds, np.inf))
    bounds = np.where(strict, above, bounds)
    return negated, np.where(np.isnan(thresholds) & inverted, -np.inf, bounds)


def _rounded_up(bounds: Array) -> Array:
    """The float32 bounds that exactly the same float32 values reach."""
    with np.errstate(all="ignore"):
        nearest = bounds.astype(np.float32)
        return np.where(nearest < bounds, np.nextafter(nearest, np.float32(np.inf)), nearest)


def _depth(if_true: Array, if_false: Array) -> int:
    """The most branches on any path. Branches may be shared, but may not form a cycle."""
    count = len(if_true)
    children = np.stack([if_true, if_false], 1)
    parents = np.bincount(children[children < count], minlength=count)
    level, depth = np.flatnonzero(parents == 0), 0
    while len(level):
        below = children[level]
        below, edges = np.unique(below[below < count], return_counts=True)
        parents[below] -= edges
        level, depth = below[parents[below] == 0], depth + 1
    if parents.any():
        raise OperatorError("a tree has a cycle, so a row might never reach a leaf")
    return depth
