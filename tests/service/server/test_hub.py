"""`hf://` addresses, against a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import onnx
import pytest

from tests.support.calls import predict
from tests.support.commands import command
from tests.support.server import serving, wait_until
from tests.support.small_models import scaling


def commit(factor, folder):
    """A model whose weights lie in a file that is not named after it."""
    model = onnx.load_from_string(scaling(factor))
    (folder / "parts").mkdir(parents=True)
    onnx.save(
        model,
        folder / "model.onnx",
        save_as_external_data=True,
        location="parts/tensors-0",
        size_threshold=0,
    )
    return {f"onnx/{n}": (folder / n).read_bytes() for n in ("model.onnx", "parts/tensors-0")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, words = self.server, urlsplit(self.path).path.split("/")[1:]
        if hub.is_stalled:
            return hub.closing.wait()
        if "gated" in words:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if words[:2] == ["api", "models"]:
            sha = hub.references[unquote(words[-1])]
            # The branch moves on while its files are being fetched.
            hub.references["main"] = "c" * 40
            siblings = [{"rfilename": name} for name in hub.commits[sha]]
            info = {"id": "org/tiny", "sha": sha, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if words[2:3] != ["resolve"]:
            return self.answer(404, b"")
        sha = hub.references.get(unquote(words[3]), words[3])
        data = hub.commits[sha]["/".join(words[4:])]
        return self.answer(
            200, data, {"X-Repo-Commit": sha, "ETag": hashlib.sha1(data).hexdigest()}
        )

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits = {c * 40: commit(n, tmp_path / c) for n, c in enumerate("abc", 1)}
        hub.references = {"main": "a" * 40, "refs/pr/3": "b" * 40}
        hub.is_stalled, hub.closing = False, threading.Event()
        threading.Thread(target=hub.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield hub
        hub.closing.set()
        hub.shutdown()


def factor(server, model):
    return predict(server, model, {"x": [[1, 1, 1]]}).json()["outputs"]["y"][0][0]


def test_a_model_comes_from_one_commit_and_outlasts_a_stalled_hub(hub):
    with serving("hf://org/tiny", "draft=hf://org/tiny@refs/pr/3/onnx/model.onnx") as server:
        assert [factor(server, "tiny"), factor(server, "draft")] == [1, 2]
    hub.is_stalled = True
    with serving("hf://org/tiny", wait=False, env={"HF_HUB_ETAG_TIMEOUT": "3"}) as server:
        assert server.http.get("/v2/health/live").status_code == 200
        assert predict(server, "tiny", {}).status_code == 503
        wait_until(server.is_ready)
        assert factor(server, "tiny") == 1
        assert "an earlier download serves" in server.log


def test_a_gated_repository_says_what_to_do(hub):
    result = command("serve", "--port", 0, "hf://org/gated")
    assert (result.returncode, "set HF_TOKEN" in result.stderr) == (1, True), result.stderr
