"""scikit-learn classifiers and a file type detector."""

from pathlib import Path

import numpy as np
import onnx
from sklearn import datasets
from threadpoolctl import threadpool_limits

from benchmarks.zoo.common import Cases, from_wheel


def magika(path: Path) -> Cases:
    """The first and last 1024 bytes of a Python file, a JPEG, a CSV file and some prose."""
    from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx", path)
    names = ["_base.py", "images/china.jpg", "data/iris.csv", "descr/wine_data.rst"]
    files = [(Path(datasets.__file__).parent / name).read_bytes().strip() for name in names]
    x = np.array([list(data[:1024] + data[-1024:]) for data in files], np.int32)
    return {"": {"bytes": x[:1]}, "b4": {"bytes": x}}


def classifier(kind: str, path: Path) -> Cases:
    """scikit-learn classifiers. All but the MLP give string labels and a ZipMap output."""
    from skl2onnx import to_onnx
    from sklearn import ensemble, impute, neural_network, pipeline, preprocessing
    from sklearn.linear_model import LogisticRegression

    data = datasets.load_digits() if kind == "mlp" else datasets.load_wine()
    x, y = data.data.astype(np.float32), data.target_names[data.target]
    model = ensemble.GradientBoostingClassifier(random_state=0)
    if kind == "mlp":
        model = neural_network.MLPClassifier((64, 32), random_state=0)
    elif kind == "pipeline":
        x.flat[::17] = np.nan
        steps = impute.SimpleImputer(), preprocessing.StandardScaler()
        model = pipeline.make_pipeline(*steps, LogisticRegression())
    options = {"zipmap": kind != "mlp"}
    with threadpool_limits(1):  # BLAS threads that wait for a busy core make this take minutes.
        model.fit(x, y)
    onnx.save(to_onnx(model, x[:1], options=options, target_opset=17), path)
    return {"": {"X": x[:1]}, "b64": {"X": np.random.default_rng(0).permutation(x)[:64]}}
