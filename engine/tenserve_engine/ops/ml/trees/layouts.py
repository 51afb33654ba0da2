"""Reads the two ways in which attributes describe trees, and refuses broken ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ops.ml.trees.ensemble import Votes
from tenserve_engine.ops.ml.trees.forest import Branches, Forest, Mode

Attributes = Mapping[str, Any]

_LEAF = -1
_MODES = {"LEAF": _LEAF} | {mode.name: mode.value for mode in Mode if mode != Mode.BRANCH_MEMBER}


def floats_of(attributes: Attributes, name: str) -> Array:
    """A list of floats, or the tensor that may stand in for it to give doubles."""
    listed, tensor = attributes.get(name, ()), attributes.get(f"{name}_as_tensor")
    if tensor is not None and len(listed):
        raise OperatorError(f"it has both {name} and {name}_as_tensor")
    return np.array(listed if tensor is None else tensor, np.float64).ravel()


def read_named_nodes(attributes: Attributes, voter: str) -> tuple[Forest, Votes]:
    """The classifier's and regressor's layout: branches and leaves named by tree and node id."""
    names = attributes["nodes_modes"]
    if unknown := set(names) - set(_MODES):
        raise OperatorError(f"{min(unknown)!r} is not a mode of a tree's node")
    modes = np.fromiter(map(_MODES.get, names), np.int64, len(names))
    trees, ids, features, if_true, if_false = (
        _integers(attributes, f"nodes_{name}", len(modes))
        for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    thresholds = _sized("nodes_values", floats_of(attributes, "nodes_values"), len(modes))
    is_branch = modes != _LEAF
    count = int(is_branch.sum())
    numbers = np.where(is_branch, is_branch.cumsum(), count + (~is_branch).cumsum()) - 1
    index = _NodeIndex(trees, ids, numbers)
    branches = Branches(
        modes[is_branch],
        features[is_branch],
        thresholds[is_branch],
        index.find(trees[is_branch], if_true[is_branch]),
        index.find(trees[is_branch], if_false[is_branch]),
        _missing_is_true(attributes, len(modes))[is_branch],
    )
    is_child = np.zeros(len(modes), np.bool_)
    is_child[branches.if_true] = is_child[branches.if_false] = True
    parentless = np.flatnonzero(~is_child[numbers])
    roots = numbers[parentless[np.unique(trees[parentless], return_index=True)[1]]]

    weights = floats_of(attributes, f"{voter}_weights")
    vote_trees, vote_ids, targets = (
        _integers(attributes, f"{voter}_{name}", len(weights))
        for name in ("treeids", "nodeids", "ids")
    )
    leaves = index.find(vote_trees, vote_ids) - count
    counted = leaves >= 0  # Old converters gave weights to branches too.
    votes = Votes(leaves[counted], targets[counted], weights[counted])
    return Forest(branches, len(modes) - count, roots), votes


def read_numbered_nodes(attributes: Attributes) -> tuple[Forest, Votes]:
    """TreeEnsemble's layout: a list of branches and a list of leaves, each read by position."""
    modes = np.array(attributes["nodes_modes"], np.int64).ravel()
    weights = floats_of(attributes, "leaf_weights")
    count = len(modes)
    _check_range("nodes_modes", modes, len(Mode))

    def children(side: str) -> Array:
        is_leaf = _integers(attributes, f"nodes_{side}leafs", count) != 0
        ids = _integers(attributes, f"nodes_{side}nodeids", count)
        _check_range(f"nodes_{side}nodeids", ids, np.where(is_leaf, len(weights), count))
        return np.where(is_leaf, ids + count, ids)

    branches = Branches(
        modes,
        _integers(attributes, "nodes_featureids", count),
        _sized("nodes_splits", floats_of(attributes, "nodes_splits"), count),
        children("true"),
        children("false"),
        _missing_is_true(attributes, count),
    )
    roots = np.array(attributes["tree_roots"], np.int64)
    _check_range("tree_roots", roots, count)
    targets = _integers(attributes, "leaf_targetids", len(weights))
    forest = Forest(branches, len(weights), roots, _members(attributes, modes))
    return forest, Votes(np.arange(len(weights)), targets, weights)


class _NodeIndex:
    def __init__(self, trees: Array, ids: Array, numbers: Array) -> None:
        self._trees, self._ids = np.unique(trees), np.unique(ids)
        self._keys, first = np.unique(self._key(trees, ids), return_index=True)
        if not len(first) or len(first) < len(ids):
            raise OperatorError("its trees must have nodes, each with an id of its own")
        self._nodes = np.stack([trees, ids, numbers])[:, first]

    def find(self, trees: Array, ids: Array) -> Array:
        found = self._nodes.take(self._keys.searchsorted(self._key(trees, ids)), 1, mode="clip")
        if (lost := np.flatnonzero((found[0] != trees) | (found[1] != ids))).size:
            raise OperatorError(f"tree {trees[lost[0]]} has no node {ids[lost[0]]}")
        numbers: Array = found[2]
        return numbers

    def _key(self, trees: Array, ids: Array) -> Array:
        return self._trees.searchsorted(trees) * len(self._ids) + self._ids.searchsorted(ids)


def _members(attributes: Attributes, modes: Array) -> tuple[Array, Array]:
    """The sets stand in one list, with NaN after each."""
    given = attributes["membership_values"]
    values = np.array(() if given is None else given, np.float64).ravel()
    owners, is_end = np.flatnonzero(modes == Mode.BRANCH_MEMBER), np.isnan(values)
    sets = int(is_end[:-1].sum()) + bool(len(values))
    if sets != len(owners):
        raise OperatorError(f"membership_values has {sets} sets for {len(owners)} nodes")
    return owners[is_end.cumsum()[~is_end]], values[~is_end]


def _missing_is_true(attributes: Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    flags = _integers(attributes, name, count) if attributes[name] else np.zeros(count)
    return flags.astype(np.bool_)


def _integers(attributes: Attributes, name: str, count: int) -> Array:
    return _sized(name, np.array(attributes[name], np.int64), count)


def _sized(name: str, values: Array, count: int) -> Array:
    if len(values) != count:
        raise OperatorError(f"{name} must have {count} entries, not {len(values)}")
    return values


def _check_range(name: str, values: Array, limit: Array | int) -> None:
    if (outside := values[(values < 0) | (values >= limit)]).size:
        raise OperatorError(f"{name} holds {outside[0]}, which is out of range")
