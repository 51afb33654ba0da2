import pytest

from tests.support.server import serving
from tests.support.small_models import MODELS, write_models


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """All the small models, with default settings. Tests must leave it as they found it."""
    folder = write_models(tmp_path_factory.mktemp("models"))
    (folder / "double.toml").write_text('labels = { y = ["cat", "dog", "eel"] }')
    (folder / "spare.onnx").write_bytes(MODELS["double"])
    with serving(folder) as running:
        yield running
        assert "Traceback" not in running.log
