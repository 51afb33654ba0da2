import pytest

from tenserve_engine import load
from tests.support.oracle import parse
from tests.support.server import serving
from tests.support.small_models import MODELS, write_models


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """All the small models, with default settings. Tests must leave it as they found it."""
    folder = write_models(tmp_path_factory.mktemp("models"))
    (folder / "double.toml").write_text('labels = { y = ["cat", "dog", "eel"] }')
    (folder / "spare.onnx").write_bytes(MODELS["double"])
    masked = """g (int64[n, 3] x, bool[n, 3] mask) => (int64[n, 3] y) {
        negated = Neg(x)
        y = Where(mask, x, negated)
    }"""
    load(parse(masked)).save(folder / "narrowed.rten")
    with serving(folder) as running:
        yield running
        assert "Traceback" not in running.log
