import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from tenserve_engine import EngineError, load
from tests.support.arrays import normal, text
from tests.support.forests import ml, random_forest
from tests.support.oracle import Case, assert_agrees_with_onnxruntime, assert_same, parse

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
SIGNS = np.float32([[-1], [1]])


def random_list(count):
    return normal(count).tolist()


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


def stump(voter, leaves, ids, weights, **changes):
    """One tree that sends a positive feature to node 2, and any other to node 1."""
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{voter}_treeids": [0] * len(ids),
        f"{voter}_nodeids": leaves,
        f"{voter}_ids": ids,
        f"{voter}_weights": weights,
    } | changes


def stump_regressor(x=SIGNS, **changes):
    attributes = stump("target", [1, 2], [0, 0], [0.2, 0.7], n_targets=1) | changes
    return ml("TreeEnsembleRegressor", x, **attributes)


def stump_classifier(leaves, ids, weights, **changes):
    attributes = stump("class", leaves, ids, weights, classlabels_int64s=[5, 7]) | changes
    return ml("TreeEnsembleClassifier", SIGNS, outputs=2, **attributes)


def numbered_trees(dtype, **changes):
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 2],
        "nodes_modes": tensor([6, 1, 6], np.uint8),
        "nodes_featureids": [0, 1, 1],
        "nodes_splits": tensor([0, 0.1, 0], dtype),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "membership_values": tensor([1, 3, 40, np.nan, 0.1, 2, np.nan], dtype),
        "nodes_trueleafs": [1, 1, 1],
        "nodes_truenodeids": [0, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "nodes_falsenodeids": [1, 2, 4],
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": tensor([1, -2, 4, 8, -0.5], dtype),
    }
    x = np.array(list(itertools.product([1, 2, 40, np.nan], [0, 0.1, 2, np.nan])), dtype)
    return ml("TreeEnsemble", x, opset=5, **attributes | changes)


def linear_classifier(scores, **attributes):
    labels = {"classlabels_strings": list("abc"[: max(scores, 2)])}
    weights = {"coefficients": random_list(3 * scores), "intercepts": random_list(scores)}
    return ml("LinearClassifier", normal(6, 3), outputs=2, **labels, **weights, **attributes)


CASES = {
    **{
        f"binary-{ids}-{weights}-{base}-{name}": stump_classifier(
            [1, 2], ids, weights, base_values=base, post_transform=name
        )
        for ids, base in [([0, 0], None), ([0, 0], [0.01]), ([0, 0], [0.01, 0.04]), ([1, 1], None)]
        for weights in ([0.2, 0.7], [-0.2, 0.3])
        for name in TRANSFORMS[:3]
    },
    **{
        f"forest-{aggregate}-{targets}": random_forest(
            targets, trees=6, depth=4, targets=targets, rows=40, aggregate_function=aggregate
        )
        for aggregate in ("SUM", "AVERAGE", "MIN", "MAX")
        for targets in (1, 3, 30)
    },
    **{
        f"forest-{name}": stump_regressor(
            **stump("target", [1, 1, 2, 2], [0, 1, 0, 1], random_list(4)),
            n_targets=2,
            base_values=[0.5, -1],
            post_transform=name,
        )
        for name in TRANSFORMS[:3]
    },
    "forest-skips-zero-scores": random_forest(
        2, trees=2, depth=3, targets=6, rows=9, post_transform="SOFTMAX_ZERO"
    ),
    "forest-deep-in-many-blocks": random_forest(3, trees=20, depth=11, targets=2, rows=1100),
    "forest-deep-one-row": random_forest(4, trees=20, depth=11, targets=2, rows=1),
    "forest-doubles": random_forest(5, trees=9, depth=4, targets=1, rows=60, dtype=np.float64),
    "forest-of-leaves": random_forest(6, trees=3, depth=0, targets=2, rows=2),
    "forest-repeated-vote": stump_regressor(**stump("target", [1, 1, 2], [0] * 3, random_list(3))),
    "distances": Case("CDist", [normal(3, 4), normal(2, 4)], opset=1, domain="com.microsoft"),
    "forest-no-rows": stump_regressor(SIGNS[:0]),
    "forest-probit": stump_regressor(post_transform="PROBIT"),
    "forest-lone-score": stump_regressor(post_transform="LOGISTIC"),
    "forest-double-thresholds": stump_regressor(
        np.array([[0.1], [0.1 + 1e-12]]),
        nodes_values=None,
        nodes_values_as_tensor=tensor([0.1, 0, 0], np.float64),
    ),
    **{
        f"numbered-{dtype.__name__}-{number}": numbered_trees(dtype, aggregate_function=number)
        for dtype in (np.float32, np.float64)
        for number in range(4)
    },
    "numbered-softmax-zero": numbered_trees(np.float32, post_transform=3),
    **{
        f"linear-{scores}-{name}": linear_classifier(scores, post_transform=name)
        for scores in (1, 2, 3)
        for name in TRANSFORMS
    },
    "linear-vector": ml("LinearRegressor", normal(3), coefficients=random_list(6), targets=2),
    "svm-linear": ml(
        "SVMClassifier",
        normal(5, 2),
        outputs=2,
        classlabels_ints=[3, 4, 5],
        coefficients=random_list(6),
        rho=[0.5],
        kernel_params=[0.0, 0, 0],
    ),
    "svm-one-class": ml(
        "SVMRegressor",
        normal(6, 2),
        coefficients=random_list(2),
        rho=[0.1],
        one_class=1,
        kernel_params=[0.0, 0, 0],
    ),
    **{
        f"normalizer-{norm}": ml(
            "Normalizer", np.float32([[-4, 1, 2], [-4, -1, -2], [0, 0, 0]]), norm=norm
        )
        for norm in ("MAX", "L1", "L2")
    },
    "scaler-integers": ml("Scaler", np.int64([[1, 2]]), offset=[0.5, 1], scale=[2.0, 3]),
    "imputer-integers": ml(
        "Imputer",
        np.int64([[1, -1], [-1, 0]]),
        imputed_value_int64s=[7, 8],
        replaced_value_int64=-1,
    ),
    "extract-from-vector": ml("ArrayFeatureExtractor", text("a", "b"), np.int64([[1], [0], [1]])),
    "extract-scalar": ml("ArrayFeatureExtractor", normal(2, 2, 3), np.array(2)),
    "vectorizer-cuts-and-pads": ml(
        "FeatureVectorizer", normal(2, 3), normal(2, 1), inputdimensions=[2, 2]
    ),
    "one-hot-floats": ml("OneHotEncoder", np.float32([1.7, 5, np.nan, -0.5]), cats_int64s=[0, 1]),
    "labels-1-to-text": ml("LabelEncoder", np.int64([1, 9]), opset=1, classes_strings=["a", "b"]),
    "labels-1-from-text": ml("LabelEncoder", text("b", "?"), opset=1, classes_strings=["a", "b"]),
    "labels-nan": ml(
        "LabelEncoder",
        np.float32([1, np.nan, -0.0, 7, -7]),
        opset=4,
        keys_floats=[1.0, np.nan, 0.0],
        values_strings=["one", "missing", "zero"],
    ),
    "categories": ml(
        "CategoryMapper", np.int64([[4, 2, 3]]), cats_int64s=[4, 2], cats_strings=["x", "y"]
    ),
    "zip-vector": ml("ZipMap", normal(2), classlabels_int64s=[5, 1]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_onnxruntime(case):
    assert_agrees_with_onnxruntime(case.model, case.feeds)


@pytest.mark.parametrize(
    "attributes",
    ['cast_to = "TO_INT64"', 'cast_to = "TO_STRING"', 'map_form = "SPARSE", max_map = 5'],
)
def test_cast_map(attributes):
    result = {"TO_INT64": "int64", "TO_STRING": "string"}.get(attributes.split('"')[1], "float")
    graph = (
        f"g (map(int64, float) x) => ({result}[] y) {{ y = ai.onnx.ml.CastMap<{attributes}>(x) }}"
    )
    model = parse(graph, domains={"ai.onnx.ml": 3})
    assert_agrees_with_onnxruntime(model, {"x": {3: 1.5, 0: -2.25, 7: 4.0}})


def test_two_voted_classes_give_the_label_of_the_higher_score():
    """ONNX Runtime answers 1 here, which is not one of the labels."""
    case = stump_classifier([1, 1, 2, 2], [0, 1, 0, 1], [0.8, 0.2, 0.3, 0.7])
    expected = {"y0": np.int64([5, 7]), "y1": np.float32([[0.8, 0.2], [0.3, 0.7]])}
    assert_same(load(case.model).run(case.feeds), expected)


def test_transforms_have_the_standard_numbers():
    """ONNX Runtime swaps these two."""
    cases = (numbered_trees(np.float64, post_transform=number) for number in range(3))
    raw, softmax, logistic = (load(case.model).run(case.feeds)["y0"] for case in cases)
    assert_same(softmax, np.exp(raw) / np.exp(raw).sum(1, keepdims=True))
    assert_same(logistic, 1 / (1 + np.exp(-raw)))


REFUSALS = {
    "cycle": stump_regressor(nodes_truenodeids=[0, 0, 0]),
    "has a cycle": numbered_trees(
        np.float32, nodes_trueleafs=[1, 0, 1], nodes_truenodeids=[0, 0, 3]
    ),
    "tree 0 has no node 9": stump_regressor(nodes_falsenodeids=[9, 0, 0]),
    "an id of its own": stump_regressor(nodes_nodeids=[0, 1, 1]),
    "nodes_values must have 3": stump_regressor(nodes_values=[0.0]),
    "-1 is not the number of a feature": stump_regressor(nodes_featureids=[-1, 0, 0]),
    "needs 4 features, but has 1": stump_regressor(nodes_featureids=[3, 0, 0]),
    "not one of 1": stump_regressor(target_ids=[0, 1]),
    "'SIDEWAYS' is not a mode": stump_regressor(nodes_modes=["SIDEWAYS", "LEAF", "LEAF"]),
    "holds 7, which is out of range": numbered_trees(np.float32, tree_roots=[7]),
    "0 sets for 2 nodes": numbered_trees(np.float32, membership_values=None),
    "must have 2 features, not 3": ml("LinearRegressor", normal(1, 3), coefficients=[1.0, 2]),
    "is for 2 features": ml("Scaler", normal(3, 1), offset=[0.0, 1], scale=[1.0, 2]),
    "'c' is not one of its": ml("OneHotEncoder", text("a", "c"), cats_strings=["a"], zeros=0),
    "index -1 is outside": ml("ArrayFeatureExtractor", normal(3), np.int64([-1])),
    "holds NaN": ml("Binarizer", np.float32([np.nan])),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_refuses(reason):
    case = REFUSALS[reason]
    with pytest.raises(EngineError, match=reason):
        load(case.model).run(case.feeds)
