"""A scikit-learn pipeline with text columns and missing values, and records to try it on."""

import csv
import io

import numpy as np
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

COLUMNS = ["Age", "Annual Income", "visits", "Home City", "plan"]
_TYPES = [FloatTensorType, FloatTensorType, Int64TensorType, StringTensorType, StringTensorType]
ROWS = [
    [34.5, 52000.25, 3, "São Paulo", "gold"],
    [None, 1234.5, 0, "Paris, Texas", "basic"],
    [61, None, 12, None, "gold"],
    [-2.25, 987654, 1, "Nowhere", None],
    [45, 70000, 7, "Zürich", "=basic"],
]
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


def _as_trained(rows):
    """A missing city is NaN, which is a category of its own. A missing plan is imputed."""
    missing = [np.nan, np.nan, None, np.nan, ""]
    cells = [[m if x is None else x for x, m in zip(row, missing, strict=True)] for row in rows]
    return np.array(cells, object)


def churn():
    """The converted pipeline, and scikit-learn's own labels and scores for `ROWS`."""
    random = np.random.default_rng(0)
    cities, plans = ["São Paulo", "Paris, Texas", "Zürich", None], ["gold", "basic", "basic", None]
    rows = [
        [
            random.normal(40, 20),
            random.normal(5e4, 3e5),
            index % 13,
            cities[index % 4],
            plans[index // 4 % 4],
        ]
        for index in range(160)
    ]
    labels = [
        "leaves" if random.random() < 0.2 + 0.2 * (index % 4) else "stays" for index in range(160)
    ]
    plan = make_pipeline(
        SimpleImputer(missing_values="", strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore"),
    )
    columns = ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), [0, 1]),
            ("visits", StandardScaler(), [2]),
            ("city", OneHotEncoder(handle_unknown="ignore"), [3]),
            ("plan", plan, [4]),
        ]
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(_as_trained(rows), labels)
    types = [(name, kind([None, 1])) for name, kind in zip(COLUMNS, _TYPES, strict=True)]
    model = convert_sklearn(pipeline, initial_types=types, target_opset=17).SerializeToString()
    given = _as_trained(ROWS)
    return model, pipeline.predict(given).tolist(), pipeline.predict_proba(given)


def as_csv(rows=ROWS, header=COLUMNS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()
