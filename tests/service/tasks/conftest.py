import pytest

from tests.support.pipelines import churn
from tests.support.server import serving
from tests.support.task_folders import FOLDERS, write_folder, write_folders


@pytest.fixture(scope="session")
def pipeline():
    """A converted pipeline, and scikit-learn's labels and scores for the sample rows."""
    return churn()


@pytest.fixture(scope="session")
def folders(tmp_path_factory, pipeline):
    root = write_folders(tmp_path_factory.mktemp("folders"))
    (root / "churn.onnx").write_bytes(pipeline[0])
    model, files = FOLDERS["embedder"]
    write_folder(root / "broken", model, files | {"tokenizer.json": "{"})
    strict = files | {"model_quantized.toml": "truncate = false"}
    write_folder(root / "strict", model, strict, "onnx/model_quantized.onnx")
    return root


@pytest.fixture(scope="session")
def server(folders):
    """The tiny folders and the pipeline. Tests must leave it as they found it."""
    with serving(folders) as running:
        yield running
        assert "Traceback" not in running.log
