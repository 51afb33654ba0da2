import numpy as np
import pytest

import tenserve
import tenserve_engine
from tests.support.calls import at_once, predict, statistics
from tests.support.cases import BATCH_CASES
from tests.support.oracle import assert_same
from tests.support.server import serving
from tests.support.small_models import MODELS, full_batches, write_models


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "double", "embed", "scale", "zip")
    for name in ("double", "embed", "scale", "zip"):
        (folder / f"{name}.toml").write_text(full_batches(8))
    for name, config in {"small": "max_batch_size = 4", "solo": "batching = false"}.items():
        (folder / f"{name}.onnx").write_bytes(MODELS["embed"])
        (folder / f"{name}.toml").write_text(config)
    for name, case in BATCH_CASES.items():
        case.write(folder / name)
    with serving(folder, "--batch-delay-ms", 30) as running:
        yield running


def runs_during(server, model, action):
    before = statistics(server, model)["execution_count"]
    result = action()
    return result, statistics(server, model)["execution_count"] - before


def test_requests_share_a_run_whatever_outputs_they_ask_for(server):
    def ask(n):
        return predict(server, "double", {"x": [[n] * 3] * 2}, outputs=["yz"[n % 2]]).json()

    answers, runs = runs_during(server, "double", lambda: at_once(ask, range(4)))
    assert answers == [{"outputs": {"yz"[n % 2]: [[2 * n] * 3] * 2}} for n in range(4)]
    assert runs == 1


def test_only_equal_shapes_merge(server):
    def ask(n):
        return predict(server, "embed", {"ids": [[n // 2] * (1 + n % 2)]}).json()["outputs"]["y"]

    answers, runs = runs_during(server, "embed", lambda: at_once(ask, range(16)))
    assert (answers, runs) == ([[[n // 2 * 10] * (1 + n % 2)] for n in range(16)], 2)


def test_inputs_without_a_batch_axis_merge_only_when_equal(server):
    def ask(n):
        return predict(server, "scale", {"x": [[n, 1]], "by": n % 2}).json()["outputs"]["y"]

    answers, runs = runs_during(server, "scale", lambda: at_once(ask, range(16)))
    assert (answers, runs) == ([[[n * (n % 2), n % 2]] for n in range(16)], 2)


def test_sequences_of_maps_are_split_and_joined(server):
    def ask(rows):
        return predict(server, "zip", {"x": [[n, 0] for n in rows]}).json()["outputs"]["y"]

    for requests in ([range(4), range(4, 8)], [range(16)]):
        expected = [[{"no": n, "yes": 0} for n in rows] for rows in requests]
        assert at_once(ask, requests) == expected


def test_only_the_culprit_gets_the_error(server):
    ids = [0, 1, 2, 31000, 4, 5, 6, 7]
    responses = at_once(lambda n: predict(server, "embed", {"ids": [[n]]}), ids)
    culprit = responses.pop(3)
    assert culprit.status_code == 400
    assert "'lookup'" in culprit.json()["error"] and "31000" in culprit.json()["error"]
    assert [r.json()["outputs"]["y"] for r in responses] == [[[n * 10]] for n in ids if n < 10]


@pytest.mark.parametrize(("model", "most_rows"), [("small", 4), ("solo", 1)])
def test_batches_can_be_capped_or_turned_off(server, model, most_rows):
    def ask(rows):
        return predict(server, model, {"ids": rows}).json()["outputs"]["y"]

    requests = [np.arange(n * 2).reshape(n, 2) % 10 for n in (1, 23, 3, 1)]
    answers, runs = runs_during(server, model, lambda: at_once(ask, requests))
    assert answers == [(rows * 10).tolist() for rows in requests]
    sizes = [entry["batch_size"] for entry in statistics(server, model)["batch_stats"]]
    assert max(sizes) == most_rows
    if model == "solo":
        assert runs == len(requests)


def test_a_bad_row_fails_a_request_that_was_cut(server):
    response = predict(server, "small", {"ids": [[1]] * 9 + [[10]] + [[1]] * 9})
    assert response.status_code == 400
    assert statistics(server, "small")["queue_depth"] == 0


@pytest.mark.parametrize("name", BATCH_CASES)
def test_each_caller_gets_the_answer_that_it_gets_alone(server, name):
    case = BATCH_CASES[name]
    engine = tenserve_engine.load(case.data)
    requests = case.requests * 4
    with tenserve.Client(server.url, trust_env=False) as client:
        answers = at_once(lambda inputs: client.infer(name, inputs), requests)
    for inputs, answer in zip(requests, answers, strict=True):
        assert_same(answer, dict(engine.run(inputs)), rtol=1e-5, atol=1e-6)
    if "safe" in name:
        assert statistics(server, name)["execution_count"] < len(requests)
