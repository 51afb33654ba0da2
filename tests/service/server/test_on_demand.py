"""Models that load on their first request, and give way to each other."""

import numpy as np
import pytest

from tests.support.calls import at_once, metrics, predict, statistics
from tests.support.oracle import parse
from tests.support.server import serving
from tests.support.triton_repository import ACCUMULATOR, write_repository

MIB = 2**20
BUDGET = 7 * MIB // 2


def table(value, size=MIB):
    text = "g (int64[n] ids) => (float[n] y) { y = Gather(table, ids) }"
    return parse(text, table=np.full(size // 4, value, np.float32))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {f"m{n}.onnx": table(n) for n in range(20)} | {
        "huge.onnx": table(0, 4 * MIB),
        "broken.onnx": "not a model",
        "sum.onnx": ACCUMULATOR,
        "sum.toml": 'state.total_in = "total_out"',
        "via.toml": "[[steps]]\nmodel = 'm7'\ninputs.ids = 'ids'\noutputs.y = 'y'",
    }
    folder = write_repository(tmp_path_factory.mktemp("models"), files)
    with serving(folder, "--lazy", "--max-model-memory", BUDGET) as running:
        yield running
        assert "Traceback" not in running.log


def value(server, model):
    return predict(server, model, {"ids": [0]}).json()["outputs"]["y"][0]


def loaded(server):
    return {
        entry["name"]
        for entry in server.http.post("/v2/repository/index", json={"ready": True}).json()
    }


def test_a_model_loads_once_however_many_ask(server):
    assert server.http.get("/v2/models/m19/ready").is_success and "m19" not in loaded(server)
    assert "m19" in server.http.get("/v2/models").json()["models"]
    assert at_once(lambda _: value(server, "m19"), range(12)) == [19] * 12
    assert server.log.count("m19 version 1 is ready") == 1
    assert server.http.get("/v2/models/m19").json()["memory"]["mapped"] >= MIB


def test_the_least_recently_used_gives_way_and_keeps_its_counts(server):
    for model in ("m1", "m2", "m1", "m3", "m1", "m4"):
        value(server, model)
    assert {"m1", "m4"} <= loaded(server) and "m2" not in loaded(server)
    assert statistics(server, "m2")["inference_count"] >= 1


def test_random_traffic_is_answered_within_the_budget(server):
    start = {"sequence_id": 1, "sequence_start": True}
    assert predict(server, "sum", {"x": [[1]]}, parameters=start).is_success

    def keep_asking(seed):
        for n in np.random.default_rng(seed).integers(19, size=8):
            assert value(server, "via" if n == 7 else f"m{n}") == n
            gauges = "tenserve_model_private_bytes", "tenserve_model_mapped_bytes"
            assert sum(metrics(server, *gauges)) <= BUDGET

    at_once(keep_asking, range(8))
    answer = predict(server, "sum", {"x": [[1]]}, parameters={"sequence_id": 1})
    assert answer.json() == {"outputs": {"y": [[2]]}}


@pytest.mark.parametrize(
    ("model", "words"), [("huge", "--max-model-memory"), ("broken", "text file")]
)
def test_a_model_that_cannot_load_says_why(server, model, words):
    response = predict(server, model, {"ids": [0]})
    assert (response.status_code, words in response.text) == (404, True), response.text
