import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.calls import predict, statistics
from tests.support.server import serving, wait_until
from tests.support.small_models import put, scaling


def factor(server, model):
    response = predict(server, model, {"x": [[1, 1, 1]]})
    if response.status_code == 404:
        return None
    (only,) = {value for rows in response.json()["outputs"].values() for value in rows[0]}
    return only


def entries(server, name):
    index = server.http.post("/v2/repository/index").json()
    return {entry.pop("version"): entry for entry in index if entry.pop("name") == name}


def control(server, action, name):
    return server.http.post(f"/v2/repository/models/{name}/{action}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    put(root / "outside.onnx", scaling(1))
    folder = root / "models"
    for name in ("all", "latest"):
        for version in (1, 2, 10):
            put(folder / name / str(version) / "model.onnx", scaling(version))
        put(folder / name / "config.pbtxt", b"max_batch_size: 4")
    put(folder / "latest" / "model.toml", b'versions = "latest"')
    put(folder / "broken.onnx", b"not a model")
    put(folder / "mislabelled.onnx", scaling(1))
    put(folder / "mislabelled.toml", b'labels.logits = ["a"]')
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--cache-dir", folder.with_name("cache")) as running:
        yield running


def test_versions(server):
    routes = ["all", "all/versions/2", "latest", "latest/versions/2"]
    assert [factor(server, route) for route in routes] == [10, 2, 10, None]
    assert server.http.get("/v2/models/all").json()["versions"] == ["1", "2", "10"]


def test_bad_models_are_explained_and_stop_no_other(server):
    assert entries(server, "broken")["1"]["state"] == "UNAVAILABLE"
    assert "'logits'" in entries(server, "mislabelled")["1"]["reason"]
    assert server.http.get("/v2/models/broken/ready").status_code == 404
    ready = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert {entry["state"] for entry in ready} == {"READY"}
    assert "Traceback" not in server.log
    assert server.log.count("config.pbtxt") == 1


@pytest.mark.parametrize("name", ["outside", "..%2Foutside", "%2e%2e", "..%5Coutside", "%00"])
def test_no_name_leaves_the_repository(server, name):
    assert control(server, "load", name).status_code == 404


def test_a_new_file_is_listed_and_then_loaded(server, folder):
    put(folder / "späte datei.onnx", scaling(4))
    assert entries(server, "späte datei") == {"1": {"state": "UNAVAILABLE", "reason": "not loaded"}}
    assert control(server, "load", "späte datei").status_code == 200
    assert factor(server, "späte datei") == 4


def test_changing_a_served_file_does_no_harm(server, folder):
    file = put(folder / "fragile.onnx", scaling(3))
    control(server, "load", "fragile")
    for damage in (lambda: put(file, scaling(5)), lambda: put(file, b""), file.unlink):
        damage()
        assert factor(server, "fragile") == 3


def test_reloads_under_load_lose_no_request(server, folder):
    file = put(folder / "busy.onnx", scaling(1))
    control(server, "load", "busy")
    done = threading.Event()

    def keep_asking():
        return [factor(server, "busy") for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for turn in range(2, 12):
                put(file, scaling(turn))
                assert control(server, "load", "busy").status_code == 200
                put(file, scaling(99)[:-30])
                assert control(server, "load", "busy").status_code == 400
                assert factor(server, "busy") == turn
        finally:
            done.set()
    seen = [caller.result() for caller in callers]
    assert all(factors == sorted(factors) for factors in seen)
    assert statistics(server, "busy")["inference_count"] == sum(map(len, seen)) + 10
    entry = entries(server, "busy")["1"]
    assert entry["state"] == "READY" and entry["reason"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_unloading_lets_go_of_the_file(server, folder):
    put(folder / "passing.onnx", scaling(6, padding=2**16))

    def mappings():
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        return maps.count(str(folder.with_name("cache")))

    before = mappings()
    control(server, "load", "passing")
    assert factor(server, "passing") == 6
    assert mappings() > before
    control(server, "unload", "passing")
    assert mappings() == before


def test_watching(tmp_path):
    with serving(tmp_path, "--watch", "--watch-interval", 0.05) as server:

        def expect(wanted):
            wait_until(lambda: server.http.get("/v2/models/m/ready").is_success, "the model")
            wait_until(lambda: factor(server, "m") == wanted, f"a factor of {wanted}")

        first = put(tmp_path / "m" / "1" / "model.onnx", scaling(1))
        expect(1)
        put(first, scaling(2)[:-30])
        wait_until(lambda: "reason" in entries(server, "m")["1"], "the failure")
        assert factor(server, "m") == 1
        put(first, scaling(2))
        expect(2)
        put(tmp_path / "m" / "2" / "model.onnx", scaling(3))
        expect(3)
        shutil.rmtree(tmp_path / "m" / "2")
        expect(2)
        put(tmp_path / "m" / "model.toml", b"max_batch_size = 5")
        wait_until(lambda: server.http.get("/v2/models/m/config").json()["max_batch_size"] == 5)
