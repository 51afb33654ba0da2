"""Memory and time stay within their limits, whatever is sent and however slowly it is read."""

import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.calls import at_once, metric, pending, predict, read_reply, statistics
from tests.support.oracle import parse
from tests.support.server import serving, wait_until
from tests.support.small_models import FOREVER, write_models

MIB = 2**20
BUDGET, RUN_LIMIT = 16 * MIB, 48 * MIB

MODELS = {
    "total": parse("g (int64[n] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }"),
    "outer": parse("g (float[n, 1] a, float[1, m] b) => (float[n, m] y) { y = Mul(a, b) }"),
    # Each row passes through 4 MiB, and how much that is follows from the shapes.
    "wide": parse(
        """g (float[n, 1] x) => (float[n, 1] y) {
            spread = Mul(x, ones)
            sums = CumSum(spread, axis)
            y = ReduceMax<axes = [1]>(sums)
        }""",
        ones=np.ones((1, MIB), np.float32),
        axis=np.int64(1),
    ),
    # Here it follows from the data.
    "tiled": parse(
        """g (float[n, 1] x, int64[1] width) => (float[n, 1] y) {
            row = Expand(one, width)
            spread = Mul(x, row)
            sums = CumSum(spread, axis)
            y = ReduceMax<axes = [1]>(sums)
        }""",
        one=np.float32(1),
        axis=np.int64(1),
    ),
    "spin": parse(
        """g (float[n, 1] x, int64 steps) => (float[n, 1] y) {
            total = Loop(steps, yes, zero) <body = b (int64 i, bool go, float sum)
                => (bool again, float more) { again = Identity(go) more = Add(sum, one) }>
            y = Add(x, total)
        }""",
        yes=np.array(True),
        zero=np.float32(0),
        one=np.float32(1),
    ),
    "suppress": parse(
        """g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[k, 3] kept) {
            kept = NonMaxSuppression(boxes, scores, most, overlap)
        }""",
        most=np.int64([10**6]),
        overlap=np.float32([0.5]),
    ),
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    small = "double", "grow", "sequence", "echo-BYTES", "echo-FP32"
    folder = write_models(tmp_path_factory.mktemp("models"), *small)
    for name, model in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(model)
    (folder / "spin.toml").write_text("run_timeout = 1\nbatch_delay_ms = 1e5\nmax_batch_size = 8")
    (folder / "suppress.toml").write_text("run_timeout = 0.2")
    limits = ["--max-pending-bytes", BUDGET, "--max-run-memory", RUN_LIMIT]
    with serving(folder, *limits, "--max-output-size", "40Mi", "--no-kernels") as running:
        yield running


@pytest.fixture
def server(limited):
    yield limited
    gauges = "tenserve_pending_bytes", "tenserve_runs_in_progress"
    wait_until(lambda: not any(metric(limited, gauge) for gauge in gauges), "an idle server")
    assert predict(limited, "double", {"x": [[1, 2, 3]]}).status_code == 200
    assert "Traceback" not in limited.log


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


@pytest.fixture
def bounded(server):
    """A server whose peak memory is checked afterwards."""
    if not Path("/proc/self/clear_refs").exists():
        pytest.skip("needs Linux's /proc")
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    idle = memory(server, "VmRSS")
    yield server
    assert memory(server, "VmHWM") - idle < 2 * BUDGET + RUN_LIMIT


def post(server, model, body):
    return server.http.post(f"/v2/models/{model}/predict", content=body)


def listed(item, size):
    count = size // (len(item) + 1)
    return count, b'{"inputs": {"x": [%b]}}' % b",".join([item] * count)


def test_bodies_that_grow_when_decoded_take_turns_or_are_refused(bounded):
    count, body = listed(b"1", 3 * MIB)
    responses = at_once(lambda _: post(bounded, "total", body), range(8))
    assert {response.status_code for response in responses} <= {200, 503}
    assert post(bounded, "total", body).json() == {"outputs": {"y": count}}


@pytest.mark.parametrize(
    ("model", "item"),
    [("total", b"1"), ("echo-BYTES", b'["ab"]'), ("sequence", b"[1]"), ("sequence", b"[]")],
)
def test_a_body_that_would_pass_the_budget_is_refused_before_it_is_decoded(bounded, model, item):
    response = post(bounded, model, listed(item, 12 * MIB)[1])
    assert (response.status_code, "--max-pending-bytes" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("outer", {"a": [[0.1]] * 1500, "b": [[0.3] * 1500]}),
        ("grow", {"shape": [1500, 1500]}),
    ],
    ids=["known from shapes", "known only after the run"],
)
def test_slow_readers_of_large_answers_are_bounded_and_block_nobody(bounded, model, inputs):
    with ExitStack() as stack:
        callers = [stack.enter_context(pending(bounded, model, inputs)) for _ in range(24)]
        statuses = [int(caller.recv(12).split()[1]) for caller in callers]
        assert sorted(statuses) == [200] + [503] * 23
        assert predict(bounded, "double", {"x": [[1, 2, 3]]}).status_code == 200


def test_an_answer_larger_than_the_budget_leaves_room_for_others(bounded):
    with pending(bounded, "outer", {"a": [[1]] * 2500, "b": [[2] * 2500]}) as slow:
        assert slow.recv(12).endswith(b"200")
        assert metric(bounded, "tenserve_pending_bytes") > BUDGET
        assert post(bounded, "total", listed(b"1", MIB // 2)[1]).status_code == 200


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_an_answer_that_is_sent_in_slices_arrives_whole(server, encoding):
    a, b = np.arange(700.0)[:, None], np.arange(900.0)[None]
    response = predict(server, "outer", {"a": a, "b": b}, {"accept-encoding": encoding})
    np.testing.assert_array_equal(response.json()["outputs"]["y"], a * b)


def test_outputs_that_shapes_show_to_be_too_large_are_refused_without_a_run(server):
    runs = statistics(server, "outer")["execution_count"]
    response = predict(server, "outer", {"a": [[1]] * 4000, "b": [[1] * 4000]})
    assert (response.status_code, "limit of 40.0MiB" in response.text) == (400, True)
    assert statistics(server, "outer")["execution_count"] == runs


@pytest.mark.parametrize(("model", "rest"), [("wide", {}), ("tiled", {"width": [MIB]})])
def test_requests_that_fit_when_cut_are_cut_and_their_runs_share_the_limit(bounded, model, rest):
    def ask(n):
        return predict(bounded, model, {"x": [[n]] * 16} | rest).json()

    assert at_once(ask, [1, 2]) == [{"outputs": {"y": [[n * MIB]] * 16}} for n in (1, 2)]


def test_one_row_that_passes_the_run_limit_is_refused(bounded):
    response = predict(bounded, "tiled", {"x": [[1]] * 4, "width": [16 * MIB]})
    assert (response.status_code, "memory" in response.text) == (400, True)


def test_a_merged_run_that_never_ends_gets_one_time_limit(server):
    started = time.monotonic()
    inputs = {"x": [[1]], "steps": FOREVER}
    responses = at_once(lambda _: predict(server, "spin", inputs), range(8))
    assert [response.status_code for response in responses] == [504] * 8
    # A limit for each half, and each of their halves, would come to 15 s.
    assert time.monotonic() - started < 8


def test_a_long_operator_stops_at_the_limit(server):
    corners = np.arange(100_000)[:, None] * 2 + [0, 0, 1, 1]
    inputs = {"boxes": corners[None], "scores": np.ones((1, 1, len(corners)), int)}
    assert predict(server, "suppress", inputs).status_code == 504


def test_the_timeout_covers_decoding(server):
    body = listed(b"[NaN]", 2 * MIB)[1][:-1] + b', "parameters": {"timeout": 1}}'
    runs = statistics(server, "echo-FP32")["execution_count"]
    assert post(server, "echo-FP32", body).status_code == 504
    assert statistics(server, "echo-FP32")["execution_count"] == runs


def test_a_large_body_of_non_finite_values_is_read_rightly(server):
    x = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 1, -1, 0], (2, 150_000))
    with pending(server, "echo-FP32", {"x": x[:, :5].tolist()}, id='NaN "Infinity"') as caller:
        assert read_reply(caller)[1]["id"] == 'NaN "Infinity"'
    answer = json.loads(predict(server, "echo-FP32", {"x": x}).content)
    np.testing.assert_array_equal(answer["outputs"]["y"], x)
