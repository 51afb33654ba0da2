"""Queues, deadlines and limits. Endless loops hold the workers, so no test races a clock."""

import gzip
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.calls import connect, metric, pending, predict, read_reply, wait_for_requests
from tests.support.server import serving, wait_until
from tests.support.small_models import FOREVER, MODELS, write_models

ENDLESS = {"steps": FOREVER}
# Unlike a plain one, a profiled run waits for a worker even when it is known to be quick.
ON_A_WORKER = {"profile": True}
POST = b"POST /v2/models/double/predict HTTP/1.1\r\nhost: localhost\r\n"


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "count", "double", "grow")
    (folder / "brief.onnx").write_bytes(MODELS["count"])
    (folder / "brief.toml").write_text("run_timeout = 0.3")
    limits = {
        "--threads": 1,
        "--run-timeout": 1000,
        "--max-queue-size": 3,
        # Endless runs make any wait look long, and one refusal would then shed the next test.
        "--max-queue-ms": 10**9,
        "--max-body-size": "1MiB",
        "--max-pending-bytes": "1.2MiB",
        "--max-run-memory": "64MiB",
        "--max-output-size": "1MiB",
        "--read-timeout": 3,
    }
    with serving(folder, *(word for pair in limits.items() for word in pair)) as running:
        yield running


@pytest.fixture
def server(limited):
    yield limited
    wait_for_requests(limited, running=0, queued=0)
    wait_until(lambda: metric(limited, "tenserve_pending_bytes") == 0, "all bytes to be released")
    assert predict(limited, "count", {"steps": 3}).json() == {"outputs": {"total": 3}}
    assert "Traceback" not in limited.log


@contextmanager
def all_workers_held(server):
    with ExitStack() as stack:
        callers = [stack.enter_context(pending(server, "count", ENDLESS)) for _ in range(2)]
        wait_for_requests(server, running=2, queued=0)
        yield callers


def test_a_full_queue_refuses_at_once_and_hang_ups_empty_it(server):
    with all_workers_held(server):
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(pending(server, "count", ENDLESS))
            wait_for_requests(server, running=2, queued=3)
            refusal = predict(server, "count", {"steps": 1})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        wait_for_requests(server, running=2, queued=0)
    assert metric(server, 'tenserve_refusals_total{reason="overloaded"}') >= 1


def test_an_urgent_request_overtakes(server):
    with all_workers_held(server) as holders, pending(server, "count", ENDLESS):
        wait_for_requests(server, running=2, queued=1)
        with pending(
            server, "count", {"steps": 2}, parameters=ON_A_WORKER | {"priority": 1}
        ) as urgent:
            wait_for_requests(server, running=2, queued=2)
            holders[0].close()
            assert read_reply(urgent)[1]["outputs"] == {"total": 2}


def test_a_deadline_fires_in_the_queue(server):
    with all_workers_held(server):
        response = predict(
            server, "count", {"steps": 1}, parameters=ON_A_WORKER | {"timeout": 50_000}
        )
        assert response.status_code == 504
        wait_for_requests(server, running=2, queued=0)


def test_a_deadline_ends_a_run(server):
    for _ in range(3):
        assert predict(server, "count", ENDLESS, parameters={"timeout": 400_000}).status_code == 504


def test_one_model_cannot_starve_another(server):
    with all_workers_held(server):
        assert predict(server, "grow", {"shape": [1, 1]}).status_code == 200


def test_an_endless_loop_in_a_model_that_was_quick_leaves_the_server_live(server):
    for _ in range(5):
        predict(server, "count", {"steps": 1})
    with pending(server, "count", ENDLESS):
        wait_for_requests(server, running=1, queued=0)
        assert predict(server, "count", {"steps": 2}).json() == {"outputs": {"total": 2}}


@pytest.mark.parametrize(
    ("model", "inputs", "status", "words"),
    [
        ("brief", ENDLESS, 504, "limit of 0.3 s"),
        ("grow", {"shape": [10**6, 10**6]}, 400, "memory"),
        ("grow", {"shape": [1000, 1000]}, 400, "limit of 1.0MiB"),
        ("grow", {"shape": [10**12, 0]}, 400, "limit of 1.0MiB"),
    ],
)
def test_a_run_past_a_limit_costs_one_error(server, model, inputs, status, words):
    response = predict(server, model, inputs)
    assert (response.status_code, words in response.json()["error"]) == (status, True), (
        response.text
    )


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b" " * 2**21, {}),
        ([b" " * 2**16] * 32, {}),
        (gzip.compress(b" " * 2**26), {"content-encoding": "gzip"}),
    ],
    ids=["declared", "chunked", "inflated"],
)
@pytest.mark.parametrize("path", ["/v2/models/double/predict", "/v2/repository/index"])
def test_a_large_body_is_refused(server, path, body, headers):
    response = server.http.post(path, content=body, headers=headers)
    assert (response.status_code, "1.0MiB" in response.json()["error"]) == (413, True)


def test_a_large_body_is_refused_before_it_is_sent(server):
    with connect(server) as caller:
        caller.sendall(POST + b"content-length: 200000000\r\nconnection: close\r\n\r\n")
        assert read_reply(caller)[0] == 413


def test_a_client_that_sends_it_all_before_reading_still_gets_its_refusal(server):
    with connect(server) as caller:
        caller.sendall(POST + b"content-length: %d\r\nconnection: close\r\n\r\n" % 2**24)
        caller.sendall(b" " * 2**24)
        assert read_reply(caller)[0] == 413


def test_bytes_in_progress_are_bounded(server):
    with all_workers_held(server), pending(server, "count", ENDLESS, id="x" * 900_000):
        wait_for_requests(server, running=2, queued=1)
        assert predict(server, "double", {"x": [[1, 2, 3]]}, id="x" * 900_000).status_code == 503
        assert predict(server, "double", {"x": [[1, 2, 3]]}).status_code == 200


def test_slow_senders_are_dropped(server):
    with connect(server) as silent, connect(server) as in_head, connect(server) as in_body:
        in_head.sendall(POST)
        in_body.sendall(POST + b"content-length: 100\r\n\r\n{")
        assert read_reply(in_body) == (408, {"error": "the body did not arrive in 3 s"})
        assert silent.recv(1) == in_head.recv(1) == b""


def test_what_is_not_http_gets_an_error_in_json(server):
    with connect(server) as caller:
        caller.sendall(b"hello\r\n\r\n")
        assert read_reply(caller) == (400, {"error": "Invalid HTTP request received."})


def test_endless_headers_are_cut_off(server):
    with connect(server) as caller, pytest.raises(ConnectionError):
        caller.sendall(POST + b"cookie: ")
        for _ in range(1024):
            caller.sendall(b"x" * 2**16)
    assert "headers pass the limit" in server.log
