"""A start with an empty cache."""

import numpy as np

from tests.support.server import serving, wait_until
from tests.support.zoo import model_folder, read_cases


def test_the_server_is_ready_before_its_kernels_and_then_switches_to_them(tmp_path):
    folder = model_folder("sklearn-gbt")
    body = {"inputs": {name: x.tolist() for name, x in read_cases(folder)["inputs"].items()}}

    def scores():
        reply = server.http.post("/v2/models/trees/predict", json=body).raise_for_status()
        return [list(row.values()) for row in reply.json()["outputs"]["output_probability"]]

    with serving(f"trees={folder / 'model.onnx'}", "--cache-dir", tmp_path) as server:
        before = scores()
        wait_until(lambda: "has switched" in server.log, "the kernels")
        np.testing.assert_allclose(scores(), before, atol=1e-6)
        assert server.log.index("version 1 is ready") < server.log.index("has switched")
    assert list(tmp_path.rglob("blob-*"))
