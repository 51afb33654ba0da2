import json
import re
import shutil
import signal
import ssl
import subprocess
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import tenserve
from tests.support.calls import at_once, metric, pending, predict, read_reply
from tests.support.commands import command
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import FOREVER, counting, scaling, write_models

SEVEN = (files("tenserve") / "demo" / "request.json").read_bytes()
ENDLESS = {"steps": FOREVER}
ROW = {"x": [[1, 2, 3]]}


def test_an_empty_default_folder_serves_the_demo_and_logs_json(tmp_path):
    env = {"TENSERVE_DEFAULT_MODELS": str(tmp_path), "TENSERVE_LOG_FORMAT": "json"}
    with serving("--access-log", env=env) as server:
        for name in ("digits", "digits-rten"):
            route = f"/v2/models/{name}/predict"
            answers = at_once(lambda _: server.http.post(route, content=SEVEN).json(), range(32))  # noqa: B023
            assert [answer["outputs"]["digit"] for answer in answers] == [[7]] * 32
        server.http.get("/%1b[31m%0a", headers={"x-request-id": "mine"})
        assert server.stop() == 0
        entries = [json.loads(line) for line in server.log.splitlines()]
    (entry,) = (entry for entry in entries if entry.get("request_id") == "mine")
    assert (entry["path"], entry["status"]) == ("/\x1b[31m\n", 404)


def test_the_application_runs_under_any_asgi_server(tmp_path):
    settings = tenserve.Settings(models=[write_models(tmp_path, "double")])
    with TestClient(tenserve.create_app(settings), root_path="/ml") as client:
        response = client.post("/ml/v2/models/double/predict", json={"inputs": ROW})
        assert response.json()["outputs"]["y"] == [[2, 4, 6]]
        assert client.post("/ml/v2/repository/models/double/unload").status_code == 200


def test_sigterm_answers_what_was_admitted(tmp_path):
    flags = ["--threads", 1, "--grace-period", PATIENCE, "--run-timeout", PATIENCE]
    with serving(write_models(tmp_path, "count", "double"), *flags) as server, ExitStack() as stack:
        holders = [stack.enter_context(pending(server, "count", ENDLESS)) for _ in range(2)]
        wait_until(lambda: metric(server, "tenserve_requests_in_flight") == 2)
        queued = stack.enter_context(pending(server, "count", {"steps": 3}))
        wait_until(lambda: metric(server, "tenserve_requests_in_flight") == 3)
        server.process.terminate()
        wait_until(lambda: predict(server, "double", ROW).status_code == 503)
        assert server.http.get("/v2/health/ready").status_code == 503
        assert server.http.get("/v2/health/live").status_code == 200
        for holder in holders:
            holder.close()
        assert read_reply(queued) == (200, {"outputs": {"total": 3}})
        assert server.process.wait(PATIENCE) == 0


def test_what_outlasts_the_grace_period_is_refused(tmp_path):
    with (
        serving(write_models(tmp_path, "count"), "--grace-period", 0.1) as server,
        pending(server, "count", ENDLESS) as caller,
    ):
        wait_until(lambda: metric(server, "tenserve_requests_in_flight") == 1)
        assert server.stop() == 0
        assert read_reply(caller)[0] == 503
        assert "Traceback" not in server.log


def test_it_is_live_while_loading_and_survives_being_killed_there(tmp_path):
    models, cache = tmp_path / "models", tmp_path / "cache"
    models.mkdir()
    for index in range(100):
        (models / f"m{index:02}.onnx").write_bytes(scaling(index, padding=2**16))
    (slow := models / "slow.onnx").write_bytes(counting(extra=FOREVER))
    with serving(models, "--cache-dir", cache, wait=False) as server:
        assert server.http.get("/v2/health/live").status_code == 200
        assert server.http.get("/v2/health/ready").status_code == 503
        assert predict(server, "slow", {"steps": 1}).headers["retry-after"] == "1"
        wait_until(lambda: "m03" in server.log)
        server.stop(signal.SIGKILL)
    slow.unlink()
    with serving(models, "--cache-dir", cache) as server:
        answers = [predict(server, f"m{n:02}", ROW).json()["outputs"]["y"] for n in range(100)]
    assert answers == [[[n, 2 * n, 3 * n]] for n in range(100)]


def test_a_cache_that_cannot_be_written_gives_a_warning(tmp_path):
    file = tmp_path / "m.onnx"
    file.write_bytes(scaling(2, padding=2**20))
    with serving(file, "--cache-dir", file / "cache") as server:
        file.write_bytes(b"")
        assert predict(server, "m", ROW).json()["outputs"]["y"] == [[2, 4, 6]]
        assert re.search("warning.*cache", server.log)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    trust = ssl.create_default_context(cafile=certificate)
    with serving("--ssl-certfile", certificate, "--ssl-keyfile", key, verify=trust) as server:
        assert server.url.startswith("https://")
        assert server.http.post("/v2/models/digits/predict", content=SEVEN).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["serve", "--port", 0, "@/notes.onnx"], 1, "notes failed to load"),
        (["serve", "--port", 0, "@/absent\x1b[31m"], 1, r"absent\x1b[31m"),
        (["serve", "--port", "http"], 2, "port: "),
        (["prepare", "@"], 1, "these models failed to load: notes"),
        (["prepare", "@/double.onnx"], 0, "double version 1 is ready"),
    ],
)
def test_commands_end_with_a_reason_and_no_traceback(tmp_path, arguments, status, words):
    (write_models(tmp_path, "double") / "notes.onnx").write_text("These are my notes.")
    result = command(*(str(word).replace("@", str(tmp_path)) for word in arguments))
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr
    assert "Traceback" not in result.stderr and "\x1b" not in result.stderr


def test_a_port_in_use_is_explained(server):
    result = command("serve", "--port", server.address.rpartition(":")[2])
    assert (result.returncode, "cannot listen on" in result.stderr) == (1, True)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    documented = set(re.findall(r"^\| `--([\w-]+)`", page, re.MULTILINE))
    assert documented == {name.replace("_", "-") for name in tenserve.Settings.model_fields} - {
        "models"
    }
