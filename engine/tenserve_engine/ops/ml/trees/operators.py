"""The tree operators. Hit rates are hints for other engines' memory layout, and change nothing."""

from abc import ABC, abstractmethod

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.ml.common import by_row, classifier_dtypes, labels_of, row_count
from tenserve_engine.ops.ml.scores import TRANSFORMS, both_classes, transform_named
from tenserve_engine.ops.ml.trees.ensemble import AGGREGATES, Ensemble
from tenserve_engine.ops.ml.trees.layouts import floats_of, read_named_nodes, read_numbered_nodes
from tenserve_engine.ops.registry import ML, PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.precision import widened

Floats = tuple[float, ...]


class TreeOperator(ABC):
    ensemble: Ensemble
    base: Array
    """What is added to the ensemble's totals, to give the score of each target."""
    keeps_input_type = False
    """Scores have the input's type, and not always float32."""

    def __call__(self, x: Array, /) -> Array | tuple[Array, Array]:
        dtype = x.dtype if self.keeps_input_type else FLOAT32
        return self.outputs((self.ensemble(x) + self.base).astype(dtype))

    @abstractmethod
    def outputs(self, scores: Array) -> Array | tuple[Array, Array]:
        """The node's outputs, from the scores before their transform."""


def _targets_shape(site: Site) -> PartialShape:
    return row_count(site), site["n_targets"]


@op("TreeEnsemble", domain=ML, since=5, shape=_targets_shape, rows=by_row)
class TreeEnsemble(TreeOperator):
    keeps_input_type = True

    def __init__(
        self,
        *,
        aggregate_function: int = 1,
        leaf_targetids: Ints,
        leaf_weights: Array,
        membership_values: Array | None = None,
        n_targets: int = 1,
        nodes_falseleafs: Ints,
        nodes_falsenodeids: Ints,
        nodes_featureids: Ints,
        nodes_hitrates: Array | None = None,
        nodes_missing_value_tracks_true: Ints = (),
        nodes_modes: Array,
        nodes_splits: Array,
        nodes_trueleafs: Ints,
        nodes_truenodeids: Ints,
        post_transform: int = 0,
        tree_roots: Ints,
    ) -> None:
        forest, votes = read_numbered_nodes(locals())
        aggregate = _numbered("aggregate_function", aggregate_function, list(AGGREGATES))
        self.ensemble = Ensemble(forest, votes, n_targets, aggregate)
        self.base = np.zeros(n_targets)
        transform = _numbered("post_transform", post_transform, list(TRANSFORMS))
        self._transform = transform_named(transform, n_targets)

    def outputs(self, scores: Array) -> Array:
        return self._transform(widened(scores)).astype(scores.dtype, copy=False)


@op("TreeEnsembleRegressor", domain=ML, shape=_targets_shape, rows=by_row)
class TreeEnsembleRegressor(TreeOperator):
    def __init__(
        self,
        *,
        aggregate_function: str = "SUM",
        base_values: Floats = (),
        base_values_as_tensor: Array | None = None,
        n_targets: int = 1,
        nodes_falsenodeids: Ints = (),
        nodes_featureids: Ints = (),
        nodes_hitrates: Floats = (),
        nodes_hitrates_as_tensor: Array | None = None,
        nodes_missing_value_tracks_true: Ints = (),
        nodes_modes: tuple[str, ...] = (),
        nodes_nodeids: Ints = (),
        nodes_treeids: Ints = (),
        nodes_truenodeids: Ints = (),
        nodes_values: Floats = (),
        nodes_values_as_tensor: Array | None = None,
        post_transform: str = "NONE",
        target_ids: Ints = (),
        target_nodeids: Ints = (),
        target_treeids: Ints = (),
        target_weights: Floats = (),
        target_weights_as_tensor: Array | None = None,
    ) -> None:
        attributes = locals()
        forest, votes = read_named_nodes(attributes, "target")
        self.ensemble = Ensemble(forest, votes, n_targets, aggregate_function)
        self.base = _one_per_score(floats_of(attributes, "base_values"), n_targets)
        self._transform = transform_named(post_transform, n_targets)

    def outputs(self, scores: Array) -> Array:
        return self._transform(scores)


def _classifier_shapes(site: Site) -> list[PartialShape | None]:
    classes = len(site["classlabels_strings"] or site["classlabels_int64s"])
    return [(row_count(site),), (row_count(site), classes)]


@op(
    "TreeEnsembleClassifier",
    domain=ML,
    shape=_classifier_shapes,
    dtype=classifier_dtypes,
    rows=by_row,
)
class TreeEnsembleClassifier(TreeOperator):
    """Converters give a binary classifier one score, which belongs to the second class.

    It is a probability if no weight is negative, and otherwise a margin.
    """

    def __init__(
        self,
        *,
        base_values: Floats = (),
        base_values_as_tensor: Array | None = None,
        class_ids: Ints = (),
        class_nodeids: Ints = (),
        class_treeids: Ints = (),
        class_weights: Floats = (),
        class_weights_as_tensor: Array | None = None,
        classlabels_int64s: Ints = (),
        classlabels_strings: tuple[str, ...] = (),
        nodes_falsenodeids: Ints = (),
        nodes_featureids: Ints = (),
        nodes_hitrates: Floats = (),
        nodes_hitrates_as_tensor: Array | None = None,
        nodes_missing_value_tracks_true: Ints = (),
        nodes_modes: tuple[str, ...] = (),
        nodes_nodeids: Ints = (),
        nodes_treeids: Ints = (),
        nodes_truenodeids: Ints = (),
        nodes_values: Floats = (),
        nodes_values_as_tensor: Array | None = None,
        post_transform: str = "NONE",
    ) -> None:
        attributes = locals()
        forest, votes = read_named_nodes(attributes, "class")
        self._labels = labels_of(classlabels_int64s, classlabels_strings)
        classes, base = len(self._labels), floats_of(attributes, "base_values")
        self.ensemble = Ensemble(forest, votes, classes, "SUM")
        self._transform = transform_named(post_transform, classes)
        self._lone_column = class_ids[0] if classes == 2 and len(set(class_ids)) == 1 else None
        self._is_probability = bool((votes.weights >= 0).all())
        self._implies_first_class = self._lone_column == 0 and len(base) < 2
        if classes == 2 and len(base) == 1:
            base = np.roll([base[0], 0], self._lone_column or 0)
        elif len(base) == 2 and self._lone_column is not None:
            base[1 - self._lone_column] = 0
        self.base = _one_per_score(base, classes)

    def outputs(self, scores: Array) -> tuple[Array, Array]:
        if self._lone_column is None:
            return self._labels.take(scores.argmax(1)), self._transform(scores)
        is_probability = self._is_probability
        labels = self._labels.take(scores[:, self._lone_column] > (0.5 if is_probability else 0))
        if self._implies_first_class:
            first = scores[:, :1]
            return labels, both_classes(first, self._transform, is_probability=is_probability)
        return labels, self._transform(scores)


def _numbered(attribute: str, number: int, names: list[str]) -> str:
    if not 0 <= number < len(names):
        raise OperatorError(f"{attribute} must be from 0 to {len(names) - 1}, not {number}")
    return names[number]


def _one_per_score(base: Array, scores: int) -> Array:
    if len(base) not in (0, scores):
        raise OperatorError(f"there are {len(base)} base values for {scores} scores")
    return base.astype(np.float64) if len(base) else np.zeros(scores)
