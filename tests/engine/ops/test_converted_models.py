"""Models as skl2onnx and onnxmltools write them."""

from pathlib import Path

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.pipeline import make_pipeline

from tenserve_engine import load
from tests.support.oracle import MODES, assert_same, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")

_rng = np.random.default_rng(0)
X = _rng.standard_normal((90, 5)).astype(np.float32)
GAPPY = np.where(_rng.random(X.shape) < 0.15, np.nan, X).astype(np.float32)
COUNTS = _rng.integers(0, 4, X.shape)
WORDS = np.array(["red", "grün", "blue", "青"], object)[COUNTS[:, :2]]
TARGET = X[:, 0] - X[:, 1] * X[:, 2]
TWO = np.where(TARGET > 0, 7, 5)
FOUR = np.array(["a", "b", "c", "d"])[np.digitize(TARGET, [-1, 0, 1])]
TEXTS = np.array(
    [
        "This is the first document.",
        "This document is the second document, of 2.",
        "",
        "And the café's THIRD one; is this the first?",
    ],
    object,
)
FEW = {"n_estimators": 5, "random_state": 0}
BOOSTED = sorted(Path(__file__).with_name("boosted").glob("*.onnx"))


def classifiers():
    return {
        "logistic": linear_model.LogisticRegression(),
        "ridge": linear_model.RidgeClassifier(),
        "linear-svc": svm.LinearSVC(),
        "svc": svm.SVC(),
        "svc-probability": svm.SVC(kernel="poly", coef0=1, probability=True, random_state=0),
        "nu-svc": svm.NuSVC(kernel="sigmoid", nu=0.2),
        "tree": tree.DecisionTreeClassifier(random_state=0),
        "forest": ensemble.RandomForestClassifier(**FEW, min_samples_leaf=3),
        "boosting": ensemble.GradientBoostingClassifier(**FEW),
        "adaboost": ensemble.AdaBoostClassifier(**FEW),
        "bayes": naive_bayes.GaussianNB(),
        "neighbours": neighbors.KNeighborsClassifier(3),
        "one-vs-rest": multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    }


MODELS = {
    **{f"{name}-binary": (model, X, TWO) for name, model in classifiers().items()},
    **{f"{name}-multiclass": (model, X, FOUR) for name, model in classifiers().items()},
    "one-class-tree": (tree.DecisionTreeClassifier(), X, np.ones_like(TWO)),
    "linear-two-targets": (linear_model.LinearRegression(), X, X[:, :2] * TARGET[:, None]),
    "svr": (svm.SVR(), X, TARGET),
    "one-class-svm": (svm.OneClassSVM(), X[::2] * 1.1, None),
    "forest-two-targets": (ensemble.ExtraTreesRegressor(**FEW), X, X[:, :2]),
    "forest-integers": (ensemble.RandomForestRegressor(**FEW), COUNTS, TARGET),
    "forest-missing": (ensemble.RandomForestRegressor(**FEW), GAPPY, TARGET),
    "boosting-regressor": (ensemble.GradientBoostingRegressor(**FEW), X, TARGET),
    "isolation-forest": (ensemble.IsolationForest(n_estimators=2, random_state=0), X, None),
    "gaussian-process": (gaussian_process.GaussianProcessRegressor(alpha=1.0), X, TARGET),
    "mixture": (mixture.GaussianMixture(2, random_state=0), X, None),
    "k-means": (cluster.KMeans(3, random_state=0), X, None),
    "preparation": (
        make_pipeline(
            impute.SimpleImputer(),
            preprocessing.RobustScaler(),
            feature_selection.SelectKBest(k=4),
            preprocessing.Normalizer("l1"),
            decomposition.PCA(3),
            preprocessing.Normalizer("max"),
        ),
        GAPPY,
        TWO,
    ),
    "columns": (
        compose.make_column_transformer(
            (preprocessing.Binarizer(), [0]),
            (preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), [1, 2]),
            (preprocessing.PolynomialFeatures(), [3, 4]),
        ),
        X,
        None,
    ),
    "one-hot-integers": (preprocessing.OneHotEncoder(drop="first"), COUNTS, None),
    "one-hot-text": (preprocessing.OneHotEncoder(handle_unknown="ignore"), WORDS, None),
    "ordinal-text": (preprocessing.OrdinalEncoder(), WORDS, None),
    "word-counts": (text.CountVectorizer(ngram_range=(1, 3)), TEXTS, None),
    "character-counts": (text.CountVectorizer(analyzer="char", ngram_range=(2, 2)), TEXTS, None),
    "tf-idf": (
        make_pipeline(text.TfidfVectorizer(), linear_model.LogisticRegression()),
        TEXTS,
        np.array([1, 2, 1, 3]),
    ),
}


def assert_agrees(model, *requests):
    loaded = {mode: load(model, **options) for mode, options in MODES.items()}
    for feeds in requests:
        expected = run_onnxruntime(model, feeds)
        for mode, ours in loaded.items():
            assert_same(ours.run(feeds), expected, atol=1e-4, label=mode)


@pytest.mark.parametrize("name", MODELS)
def test_scikit_learn(name):
    estimator, x, y = MODELS[name]
    types = None
    if x.dtype == object:
        types = [("X", data_types.StringTensorType([None, *x.shape[1:]]))]
    # ONNX Runtime's default locale is not installed everywhere.
    options = {
        text.CountVectorizer: {"locale": "C.UTF-8"},
        text.TfidfVectorizer: {"locale": "C.UTF-8"},
    }
    model = to_onnx(
        estimator.fit(x, y),
        None if types else x[:1],
        initial_types=types,
        options=options if x is TEXTS else None,
        target_opset={"": 18, "ai.onnx.ml": 3},
    )
    assert_agrees(model.SerializeToString(), {"X": x}, {"X": x[:1]})


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (tree.DecisionTreeClassifier(), {"decision_path": True, "decision_leaf": True}),
        (ensemble.GradientBoostingClassifier(**FEW), {"raw_scores": True}),
        (neighbors.KNeighborsClassifier(3), {"optim": "cdist"}),
    ],
    ids=["decision-path", "raw-scores", "cdist"],
)
def test_converter_options(estimator, options):
    model = to_onnx(estimator.fit(X, FOUR), X[:1], options=options | {"zipmap": False})
    assert_agrees(model.SerializeToString(), {"X": X})


def test_dictionary_input():
    rows = [{"size": 1.5, "age": 3.0}, {"size": -2.0, "rooms": 4.0}]
    entries = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    )
    model = to_onnx(DictVectorizer().fit(rows), initial_types=[("X", entries)])
    assert_agrees(model.SerializeToString(), *({"X": row} for row in [*rows, {"other": 1.0}]))


@pytest.mark.parametrize("path", BOOSTED, ids=lambda path: path.stem)
def test_xgboost_and_lightgbm(path):
    x = np.column_stack([GAPPY[:, :4], np.where(np.isnan(GAPPY[:, 4]), np.nan, COUNTS[:, 0] * 2)])
    x = x.astype(np.float32)
    assert_agrees(path, {"X": x}, {"X": x[:1]})
