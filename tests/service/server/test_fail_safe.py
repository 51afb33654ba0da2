"""Mistakes in a deployment end in a refusal or a warning, never in a silent fault."""

import ctypes
import os
import re
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.support.calls import connect, metric, pending, predict, read_reply
from tests.support.commands import command
from tests.support.oracle import parse
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import FOREVER, put, scaling, write_models
from tests.support.zoo import model_folder

ROW = {"x": [[1, 1, 1]]}
# Its made-up input, which is no multiple of seven, cannot be reshaped.
PICKY = parse(
    "g (float[n] x) => (float[k, 7] y) { y = Reshape(x, shape) }", shape=np.int64([-1, 7])
)
WITH_DEFAULT = parse(
    "g (float[n, 3] x, float[3] by) => (float[n, 3] y) { y = Mul(x, by) }",
    by=np.float32([2, 2, 2]),
)
PAIR = parse("g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add(a, b) }")
CUSTOM = parse("g (float[n] x) => (float[n] y) { y = ours.Twice(x) }", domains={"ours": 1})
DECLARED = parse("g (float[n, 4] x) => (float[1, 4] y) { y = Relu(x) }")
_CACHE = "float[batch, 2, past_length, kv_cache_dim]"
DECODER = parse(
    f"""g (float[1, 8, 32] x, {_CACHE} past_key, {_CACHE} past_value) => (y, keys, values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            x, x, x, past_key, past_value, last, total)
    }}""",
    domains={"com.microsoft": 1},
    last=np.int32([7]),
    total=np.int32(8),
)
OPERATORS = b"""
def twice(x):
    if len(x) == 13:
        raise MemoryError
    return x * 2

CUSTOM_OPS = {"Twice": twice}
"""


def index(server):
    entries = server.http.post("/v2/repository/index").json()
    return {(entry.pop("name"), entry.pop("version")): entry for entry in entries}


def factor(server, model):
    response = predict(server, model, ROW)
    return response.json()["outputs"]["y"][0][0] if response.is_success else response.status_code


def control(server, action, name, **parameters):
    route = f"/v2/repository/models/{name}/{action}"
    return server.http.post(route, json={"parameters": parameters})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root") / "models"
    for path, scale in {
        "ranker/1/net.onnx": 1,
        "ranker/2/net.onnx": 2,
        "t5/encoder_model.onnx": 3,
        "bart/encoder_model.onnx": 4,
        "stats.onnx": 5,
        "models--org--tiny/snapshots/0f3a/onnx/model.onnx": 6,
    }.items():
        put(folder / path, scaling(scale))
    for name, labels in {
        "headed": b"label\ncat\ndog\neel\n",
        "short": b"cat\ndog\n",
        "latin": b"b\xe4r\ndog\neel\n",
    }.items():
        put(folder / f"{name}.onnx", scaling(1))
        put(folder / f"{name}.toml", b'labels.y = "%b.txt"' % name.encode())
        put(folder / f"{name}.txt", labels)
    for name, model in {"picky": PICKY, "by": WITH_DEFAULT, "pair": PAIR, "twice": CUSTOM}.items():
        put(folder / f"{name}.onnx", model)
    put(folder / "declared.onnx", DECLARED)
    put(folder / "decoder.onnx", DECODER)
    put(folder.with_name("ops.py"), OPERATORS)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        folder, "--custom-ops", folder.with_name("ops.py"), "--max-body-size", "1,024KB"
    ) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("variable", ["TENSERVE_API_KEY", "TENSERVE_ADMIN_KEY"])
@pytest.mark.parametrize("value", ["", "\n"])
def test_an_empty_key_stops_the_start(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    result = command("serve", "--port", 0)
    assert (result.returncode, "_key: it is set but empty" in result.stderr) == (2, True)


def test_names_that_clash_are_all_served(server):
    expected = {
        "net": 2,
        "net/versions/1": 1,
        "ranker": 2,
        "ranker/versions/1": 1,
        "t5-encoder_model": 3,
        "t5": 3,
        "bart-encoder_model": 4,
        "encoder_model": 404,
        "models-stats": 5,
        "stats": 5,
        "tiny": 6,
        "0f3a": 6,
    }
    assert {route: factor(server, route) for route in expected} == expected
    assert "is served as 't5-encoder_model'" in server.log


def test_unloading_one_version_leaves_the_others(server):
    assert control(server, "unload", "ranker", version="7").status_code == 404
    assert control(server, "unload", "ranker", version="2").status_code == 200
    assert [factor(server, "net"), factor(server, "net/versions/2")] == [1, 404]
    assert control(server, "load", "net", version=2).status_code == 200
    assert factor(server, "net") == 2


def test_a_failed_warm_up_is_reported(server):
    entry = index(server)["picky", "1"]
    assert entry["state"] == "READY" and "warm-up on made-up inputs failed" in entry["reason"]
    assert "warning picky version 1: its warm-up" in server.log


def test_labels_that_do_not_fit_are_reported(server):
    entries = index(server)
    assert "3 classes but 4 labels" in entries["headed", "1"]["reason"]
    assert "labels" not in server.http.get("/v2/models/headed").json()["outputs"][0]
    assert "3 classes but 2 labels" in entries["short", "1"]["reason"]
    assert "latin.txt must be saved as UTF-8" in entries["latin", "1"]["reason"]


def test_custom_operators_come_from_the_flag(server):
    assert predict(server, "twice", {"x": [1, 2]}).json() == {"outputs": {"y": [2, 4]}}


def test_a_host_that_is_out_of_memory_says_so_and_logs_it(server):
    assert predict(server, "twice", {"x": [1] * 13}).status_code == 503
    assert "twice ran out of memory" in server.log


def test_a_size_with_a_comma_is_read_whole(server):
    statuses = [predict(server, "net", ROW, id="x" * size).status_code for size in (10**6, 2**20)]
    assert statuses == [200, 413]


def test_metadata_gives_the_shape_that_inference_does(server):
    assert server.http.get("/v2/models/declared").json()["outputs"][0]["shape"] == [-1, 4]


def test_the_example_of_a_decoder_with_an_empty_cache_runs(server):
    example = server.http.get("/v2/models/decoder/example").json()
    assert example["inputs"]["past_key"] == [[[], []]]
    answer = server.http.post("/v2/models/decoder/predict", json=example).json()
    assert np.shape(answer["outputs"]["y"]) == (1, 8, 32)


def test_an_input_with_a_default_can_be_set(server):
    for rest, y in [({}, [2, 2, 2]), ({"by": [1, 2, 3]}, [1, 2, 3]), ({}, [2, 2, 2])]:
        assert predict(server, "by", ROW | rest).json() == {"outputs": {"y": [y]}}
    assert [each["name"] for each in server.http.get("/v2/models/by").json()["defaults"]] == ["by"]


def test_whole_numbers_may_be_written_as_fractions(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1.0, 3.0], "data": [1, 2, 3]}
    body = {"inputs": [tensor], "parameters": {"timeout": 5e8, "priority": 1.0}}
    assert server.http.post("/v2/models/net/infer", json=body).status_code == 200
    tensor["shape"] = [1.5, 2]
    assert "shape[0]" in server.http.post("/v2/models/net/infer", json=body).json()["error"]


def test_inputs_that_disagree_on_a_dimension_are_named(server):
    error = predict(server, "pair", {"a": [[1, 2]] * 2, "b": [[1, 2]] * 3}).json()["error"]
    assert all(word in error for word in ("'a'", "'b'", "'n'")), error


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"\xff\xd8\xff\xe0" + b"[{" * 200, "a JPEG image"),
        (b"\x89PNG\r\n\x1a\n", "a PNG image"),
        (b"\xef\xbb\xbfage,income\r\n3,4\r\n", "CSV"),
        (b"1;2;3\n", "CSV"),
        (b"\x93NUMPY\x01\x00", "a numpy file"),
    ],
)
def test_a_body_that_is_not_json_is_called_what_it_is(server, body, words):
    response = server.http.post("/v2/models/net/infer", content=body)
    assert (response.status_code, words in response.json()["error"]) == (400, True)


def test_error_counters_are_there_before_the_first_error(server):
    text = server.http.get("/metrics").text
    assert 'tenserve_refusals_total{reason="internal"} 0' in text
    assert 'tenserve_requests_total{model="pair",outcome="internal",version="1"} 0' in text


def test_the_servers_metadata_answers_with_a_trailing_slash(server):
    assert server.http.get("/v2/").json() == server.http.get("/v2").json()


@pytest.mark.parametrize(("size", "status"), [(60_000, 200), (70_000, 400), (200_000, 400)])
def test_headers_that_arrive_at_once_meet_the_limit(server, size, status):
    with connect(server) as caller:
        head = b"GET /v2 HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncookie: %b\r\n\r\n"
        caller.sendall(head % (b"x" * size))
        assert int(caller.recv(12).split()[1]) == status


def test_pipelined_requests_are_answered_in_order(server):
    def request(n, last):
        body = b'{"inputs": {"x": [[%d, 0, 0]]}}' % n
        head = b"POST /v2/models/net/predict HTTP/1.1\r\ncontent-length: %d\r\n" % len(body)
        return head + b"connection: close\r\n" * last + b"\r\n" + body

    with connect(server) as caller, caller.makefile("rb") as stream:
        caller.sendall(b"".join(request(n, n == 4) for n in range(1, 5)))
        assert re.findall(rb'"y":\[\[(\d)', stream.read()) == [b"2", b"4", b"6", b"8"]


def test_strict_readiness(tmp_path):
    put(tmp_path / "m" / "1" / "model.onnx", scaling(1))
    put(tmp_path / "picky.onnx", PICKY)
    assert command("prepare", tmp_path, "--strict-readiness").returncode == 1
    with serving(tmp_path, "--strict-readiness", wait=False) as server:
        wait_until(lambda: "not ready" in server.log)
        assert not server.is_ready() and factor(server, "m") == 1
        assert index(server)["picky", "1"]["state"] == "UNAVAILABLE"

        put(tmp_path / "picky.toml", b'warmup = "picky.json"')
        put(tmp_path / "picky.json", b'{"inputs": {"x": [1, 2, 3, 4, 5, 6, 7]}}')
        assert control(server, "load", "picky").status_code == 200
        assert server.is_ready()

        for version in "21":
            put(tmp_path / "m" / version / "model.onnx", PICKY)
            assert "warm-up" in control(server, "load", "m").json()["error"]
            assert server.is_ready() and factor(server, "m") == 1


def test_watching_finds_the_first_model_of_an_empty_default_folder(tmp_path):
    flags = ["--default-models", tmp_path, "--watch", "--watch-interval", 0.05]
    with serving(*flags) as server:
        for version in (2, 3):
            put(tmp_path / "ranker" / str(version) / "net.onnx", scaling(version))
            wait_until(lambda: factor(server, "net") == version)  # noqa: B023
        shutil.rmtree(tmp_path / "ranker" / "2")
        wait_until(lambda: factor(server, "net/versions/2") == 404)
        assert server.http.get("/v2/models/net").json()["versions"] == ["3"]


def test_a_draining_server_closes_connections_and_an_idle_one_is_kept_as_told(tmp_path):
    flags = ["--keep-alive", 1, "--read-timeout", PATIENCE, "--grace-period", PATIENCE]
    no_reuse = httpx.Limits(max_keepalive_connections=0)
    with serving(write_models(tmp_path, "count"), *flags, limits=no_reuse) as server:
        with connect(server) as idle:
            idle.sendall(b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n")
            with idle.makefile("rb") as stream:
                assert b"connection: close" not in stream.read()
        with pending(server, "count", {"steps": FOREVER}):
            wait_until(lambda: metric(server, "tenserve_requests_in_flight"))
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log)
            assert server.http.get("/v2/health/live").headers["connection"] == "close"


@pytest.mark.parametrize(("hard", "sheds"), [(256, True), (1024, False)])
def test_idle_connections_cannot_lock_a_probe_out(tmp_path, hard, sheds):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    models = write_models(tmp_path, "count")
    with serving(models, before_exec=few_files) as server, ExitStack() as stack:
        stack.enter_context(pending(server, "count", {"steps": FOREVER}))
        wait_until(lambda: metric(server, "tenserve_requests_in_flight"))
        for count in range(300):
            stack.enter_context(connect(server))
            if count % 50 == 49:
                with pending(server, "count", {"steps": 1}) as probe:
                    assert read_reply(probe)[0] == 200
        assert ("closing idle connections" in server.log) == sheds
        assert metric(server, "tenserve_requests_in_flight") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it uses prctl")
def test_a_host_that_denies_executable_memory_serves_from_numpy():
    def deny():
        set_mdwe, refuse_exec_gain = 65, 1
        if ctypes.CDLL(None).prctl(set_mdwe, refuse_exec_gain, 0, 0, 0):
            raise OSError

    path = model_folder("magika") / "model.onnx"
    assert command("prepare", path).returncode == 0
    try:
        with serving(path, before_exec=deny) as server:
            example = server.http.get("/v2/models/magika/example").content
            assert server.http.post("/v2/models/magika/predict", content=example).is_success
            assert "the model runs in numpy" in server.log
    except subprocess.SubprocessError:
        pytest.skip("Linux has PR_SET_MDWE from version 6.3")


def test_a_pods_volume_and_its_memory_high_are_honoured(tmp_path):
    cache, file = tmp_path / "cache", tmp_path / "m.onnx"
    put(file, scaling(1, padding=2**20))
    assert command("prepare", file, "--cache-dir", cache).returncode == 0
    # This is what Kubernetes does to a volume that has an fsGroup.
    for path in cache, *cache.rglob("*"):
        path.chmod(path.stat().st_mode | 0o660 | (0o2110 if path.is_dir() else 0))
    entries = {path: path.stat().st_ino for path in cache.rglob("*") if path.stat().st_size > 2**20}

    put(tmp_path / "cgroup" / "memory.high", b"%d" % 2**24)
    redirect = f"from tenserve_engine import host; host._CGROUPS = host.Path('{tmp_path}/cgroup')"
    put(tmp_path / "site" / "sitecustomize.py", redirect.encode())
    search = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.getenv("PYTHONPATH")])])
    with serving(file, "--cache-dir", cache, env={"PYTHONPATH": search}) as server:
        refusal = predict(server, "m", {"x": [[1, 1, 1]] * 400_000})
        assert f"--max-pending-bytes is {2**22}" in refusal.json()["error"]
        assert "warning" not in server.log
    assert entries and entries == {path: path.stat().st_ino for path in entries}
