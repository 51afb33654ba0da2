"""Writes the models in this folder, fitted to random numbers.

Made with xgboost 3.2, lightgbm 4.7 and onnxmltools 1.16, which the suite itself does not need.
"""

from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType

rng = np.random.default_rng(0)
x = rng.standard_normal((300, 5)).astype(np.float32)
x[:, 4] = rng.integers(0, 8, len(x))
target = x[:, 0] - x[:, 1] * x[:, 2] + 2 * np.isin(x[:, 4], [0, 3, 6])
x[rng.random(x.shape) < 0.1] = np.nan
two, three = (target > 1).astype(int), np.digitize(target, [0, 1.5])

small = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1}
light = small | {"verbose": -1, "min_data_per_group": 5}
categories = {"categorical_feature": [4]}
MODELS = {
    "xgboost-binary": xgboost.XGBClassifier(**small).fit(x, two),
    "xgboost-multiclass": xgboost.XGBClassifier(**small).fit(x, three),
    "xgboost-regressor": xgboost.XGBRegressor(**small).fit(x, target),
    "xgboost-poisson": xgboost.XGBRegressor(**small, objective="count:poisson").fit(x, three),
    "lightgbm-binary": lightgbm.LGBMClassifier(**light).fit(x, two, **categories),
    "lightgbm-multiclass": lightgbm.LGBMClassifier(**light).fit(x, three),
    "lightgbm-regressor": lightgbm.LGBMRegressor(**light).fit(x, target, **categories),
    "lightgbm-forest": lightgbm.LGBMClassifier(
        **light, boosting_type="rf", subsample=0.7, subsample_freq=1
    ).fit(x, two),
}

for name, model in MODELS.items():
    convert = getattr(onnxmltools, f"convert_{name.split('-')[0]}")
    converted = convert(model, name=name, initial_types=[("X", FloatTensorType([None, 5]))])
    Path(__file__).with_name(f"{name}.onnx").write_bytes(converted.SerializeToString())
