"""Triton's configuration, pipelines and sequences, on a real server."""

import shutil

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.calls import at_once, metric, predict, statistics
from tests.support.oracle import onnxruntime_session
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import MODELS, full_batches, scaling
from tests.support.triton_repository import ACCUMULATOR, ADD, FILES, write_repository
from tests.support.zoo import model_folder

ROW = {"x": [[1, 2, 3]]}
STATE = 'state.total_in = "total_out"\n'


def step(model, inputs, outputs):
    return f"[[steps]]\nmodel = '{model}'\ninputs = {{{inputs}}}\noutputs = {{{outputs}}}\n"


OURS = {
    "chain.toml": step("both", "IN = 'x'", "OUT = 'm'") + step("newest", "x = 'm'", "y = 'y'"),
    "lookup.toml": step("embed", "ids = 'ids'", "y = 'y'"),
    "running.toml": step("sum", "x = 'x'", "y = 'm'") + step("negate", "x = 'm'", "y = 'y'"),
    "pair.onnx": ADD,
    "pair.toml": full_batches(4),
    "fork.toml": step("pair", "a = 'x', b = 'x'", "sum = 'p'")
    + step("pair", "a = 'x', b = 'w'", "sum = 'q'"),
    "mistyped.toml": step("add", "a = 'x', b = 'x'", "sum = 'm'")
    + step("embed", "ids = 'm'", "y = 'y'"),
    "circle.toml": step("add", "a = 'x', b = 'y'", "sum = 'y'"),
    "lacking.toml": step("add", "a = 'x'", "sum = 'y'"),
    "dangling.toml": step("tokenize", "", "y = 'y'"),
    "ping.toml": step("pong", "", "y = 'y'"),
    "pong.toml": step("ping", "", "y = 'y'"),
    "garbled/1/model.onnx": scaling(1),
    "garbled/config.pbtxt": "max_batch_size: four",
    "overridden/1/model.onnx": scaling(1),
    "overridden/config.pbtxt": "max_batch_size: 4",
    "overridden/model.toml": "max_batch_size = 2",
    "impatient/1/model.onnx": scaling(1),
    "impatient/config.pbtxt": """max_batch_size: 4 dynamic_batching {
        max_queue_delay_microseconds: 200000000
        default_queue_policy { default_timeout_microseconds: 1000 } }""",
    **{f"{name}.onnx": ACCUMULATOR for name in ("sum", "brief", "few", "merged")},
    "sum.toml": STATE,
    "brief.toml": STATE + "sequence_timeout = 0.05",
    "few.toml": STATE + "max_sequences = 2\nmax_state_memory = 12",
    "merged.toml": STATE + full_batches(4),
    "wrong.onnx": MODELS["embed"],
    "wrong.toml": 'state.ids = "y"',
    "unfit/1/model.onnx": ACCUMULATOR,
    "unfit/config.pbtxt": FILES["accumulate/config.pbtxt"],
    "unfit/initial_state/hundred": np.float64(100).tobytes(),
    "flat.onnx": ACCUMULATOR,
    "flat.toml": 'state.total_in = { output = "total_out", shape = [1] }',
    "silero.toml": 'state.state = "stateN"\nbatch_delay_ms = 20',
    **{f"canary/{version}/model.onnx": scaling(version) for version in (1, 2)},
    "canary/model.toml": "default_version = 1",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_repository(tmp_path_factory.mktemp("models"), FILES | OURS)
    shutil.copy(model_folder("silero-vad") / "model.onnx", folder / "silero.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--no-kernels") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, network_timeout=PATIENCE) as opened:
        yield opened


def tensor(name, values):
    array = np.float32(values)
    return triton.InferInput(name, list(array.shape), "FP32").set_data_from_numpy(array)


def reason(server, name):
    index = server.http.post("/v2/repository/index").json()
    (entry,) = (entry for entry in index if entry["name"] == name)
    assert entry["state"] == "UNAVAILABLE"
    return entry["reason"]


def add(server, model, sequence, x, **flags):
    parameters = {"sequence_id": sequence} | {f"sequence_{flag}": True for flag in flags}
    response = predict(server, model, {"x": np.float32(x).reshape(-1, 1)}, parameters=parameters)
    answer = response.json()
    return (
        answer["outputs"]["y"][0][0]
        if response.is_success
        else (response.status_code, answer["error"])
    )


def test_stated_version_policies_hold(client):
    assert client.get_model_metadata("ranker")["versions"] == ["1", "2"]
    assert client.get_model_metadata("newest")["versions"] == ["2", "3"]
    assert client.infer("ranker", [tensor("x", [[1, 1, 1]])]).get_response()["model_version"] == "2"
    with pytest.raises(InferenceServerException, match="left out"):
        client.infer("ranker", [tensor("x", [[1, 1, 1]])], model_version="3")
    assert client.is_model_ready("net")


def test_labels_and_batching(client):
    outputs = [triton.InferRequestedOutput("y", class_count=1)]
    result = client.infer("ranker", [tensor("x", [[1, 3, 2]])], outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"6.000000:1:dog"]]
    config = client.get_model_config("ranker")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [3])
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert client.get_model_config("overridden")["max_batch_size"] == 2
    with pytest.raises(InferenceServerException, match="waited for the limit"):
        client.infer("impatient", [tensor("x", [[1, 3, 2]])])


def test_a_reshape(client, server):
    assert client.get_model_metadata("negate")["inputs"][0]["shape"] == [-1, 1]
    assert client.infer("negate", [tensor("x", [[1], [2]])]).as_numpy("y").tolist() == [[-1], [-2]]
    example = server.http.get("/v2/models/negate/example").content
    assert server.http.post("/v2/models/negate/predict", content=example).is_success


def test_what_is_ignored_is_named_once(server):
    for field in (
        "instance_group",
        "parameters",
        "input.format",
        "dynamic_batching.preferred_batch_size",
    ):
        assert server.log.count(f" {field} in config.pbtxt") == 1, field
    assert not any(word in server.log for word in ("nonsense", "count in", "warm-up"))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tokenize", "Triton's 'python' backend"),
        ("garbled", "config.pbtxt: 1:17"),
        ("mistyped", "step 2 (embed) takes 'ids' as int64[n, t], but 'm' is float32[n, 3]"),
        ("circle", "step 1 (add) waits for its own output"),
        ("lacking", "step 1 (add) is not given its input 'b'"),
        ("dangling", "its step 'tokenize' cannot run"),
        ("ping", "leads back to itself"),
        ("wrong", "state 'ids' is int64"),
        ("unfit", "'total_in' of FP32 and shape [1, 1] takes 4 bytes, but got 8"),
        ("flat", "the initial state does not fit: input 'total_in' must have rank 2"),
    ],
)
def test_what_cannot_be_served_is_in_the_index_with_the_reason(server, name, words):
    assert words in reason(server, name)


def test_an_ensemble(client, server):
    metadata = client.get_model_metadata("both")
    names = [[each["name"] for each in metadata[side]] for side in ("inputs", "outputs")]
    assert (metadata["platform"], names) == ("ensemble", [["IN"], ["OUT"]])
    assert client.infer("both", [tensor("IN", [[1, 2, 3]])]).as_numpy("OUT").tolist() == [[3, 6, 9]]
    response = predict(server, "chain", ROW)
    assert response.json() == {"outputs": {"y": [[9, 18, 27]]}}
    assert response.headers["x-model-version"] == "1"
    assert server.http.get("/v2/models/both/nodes?kind=operator").json()["total"] == 3
    assert metric(server, "tenserve_pending_bytes") == 0


def test_independent_steps_overlap_and_join_their_models_batches(server):
    def ask(n):
        return predict(server, "fork", {"x": [[n] * 3], "w": [[1] * 3]}).json()["outputs"]

    assert at_once(ask, [5, 7]) == [{"p": [[2 * n] * 3], "q": [[n + 1] * 3]} for n in (5, 7)]
    assert statistics(server, "pair")["execution_count"] == 1


def test_a_failure_names_its_step(server):
    response = predict(server, "lookup", {"ids": [[99]]})
    assert (response.status_code, "step 1 (embed) failed" in response.text) == (400, True)


def test_tritons_sequences(client):
    def send(model, sequence, x, **flags):
        return client.infer(model, [tensor("x", [[x]])], sequence_id=sequence, **flags)

    assert [each["name"] for each in client.get_model_metadata("accumulate")["inputs"]] == ["x"]
    results = [
        send("accumulate", 7, 1, sequence_start=True),
        send("accumulate", "7", 50, sequence_start=True),
        send("accumulate", 7, 2, sequence_end=True),
    ]
    assert [result.as_numpy("y").item() for result in results] == [101, 150, 103]
    assert results[0].as_numpy("total_out") is None
    with pytest.raises(InferenceServerException, match="START flag"):
        send("accumulate", 7, 1)

    first, second = send("controlled", 2**63, 1, sequence_start=True), send("controlled", 2**63, 2)
    assert [result.as_numpy("started").item() for result in (first, second)] == [6, 5]
    assert (second.as_numpy("id").item(), second.as_numpy("seen_out").tolist()) == (2**63, [[1, 2]])


def test_steps_of_one_sequence_run_once_each_and_a_failed_one_changes_nothing(server):
    assert add(server, "sum", "a", 0, start=True) == 0
    assert sorted(at_once(lambda _: add(server, "sum", "a", 1), range(40))) == list(range(1, 41))
    late = {"sequence_id": "a", "timeout": 1}
    assert predict(server, "sum", {"x": [[1]]}, parameters=late).status_code == 504
    assert add(server, "sum", "a", 2, end=True) == 42
    assert "with a sequence_id" in predict(server, "sum", {"x": [[1]]}).json()["error"]
    outputs = predict(server, "sum", {"x": [[1]], "total_in": [[2]]}).json()["outputs"]
    assert outputs == {"y": [[3]], "total_out": [[3]]}


def test_steps_of_different_sequences_share_a_run(server):
    assert at_once(lambda n: add(server, "merged", n, n, start=True), [1, 2, 3, 4]) == [1, 2, 3, 4]
    assert at_once(lambda n: add(server, "merged", n, 10, end=True), [1, 2, 3, 4]) == [
        11,
        12,
        13,
        14,
    ]
    assert statistics(server, "merged")["execution_count"] == 2


def test_a_pipeline_passes_its_sequence_on(server):
    assert [add(server, "running", 9, 1, start=True), add(server, "running", 9, 2, end=True)] == [
        -1,
        -3,
    ]


def test_sequences_are_bounded_and_say_how_they_ended(server):
    add(server, "brief", 1, 1, start=True)
    wait_until(lambda: metric(server, 'tenserve_sequences{model="brief"') == 0)
    assert "expired after 0.05 s" in add(server, "brief", 1, 1)[1]

    assert add(server, "few", 1, [1] * 4, start=True)[0] == 503
    assert [add(server, "few", n, 1, start=True) for n in (1, 2)] == [1, 1]
    assert add(server, "few", 3, 1, start=True)[0] == 503
    server.http.post("/v2/repository/models/few/load")
    assert "the model was reloaded" in add(server, "few", 1, 1)[1]


def test_a_hundred_callers_stream_sound_in_merged_runs(server, folder):
    session = onnxruntime_session((folder / "silero.onnx").read_bytes())
    sound = np.random.default_rng(0).normal(0, 0.2, (100, 4, 1, 576)).astype(np.float32).round(3)

    def stream(caller):
        heard = []
        for index, chunk in enumerate(sound[caller]):
            parameters = {
                "sequence_id": caller + 1,
                "sequence_start": index == 0,
                "sequence_end": index == 3,
            }
            response = predict(
                server, "silero", {"input": chunk, "sr": 16000}, parameters=parameters
            )
            heard.append(response.json()["outputs"]["output"][0][0])
        return heard

    state, expected = np.zeros((2, 100, 128), np.float32), []
    for index in range(4):
        feeds = {"input": sound[:, index, 0], "state": state, "sr": np.array(16000)}
        output, state = session.run(None, feeds)
        expected.append(output[:, 0])
    np.testing.assert_allclose(at_once(stream, range(100)), np.transpose(expected), atol=1e-5)
    assert statistics(server, "silero")["execution_count"] < 400


def test_a_new_version_can_be_tried_before_it_takes_the_traffic(server, folder):
    def versions():
        routes = "canary", "canary/versions/2"
        return [predict(server, route, ROW).headers["x-model-version"] for route in routes]

    assert versions() == ["1", "2"]
    write_repository(
        folder, {"canary/3/model.onnx": "broken", "canary/model.toml": "default_version = 3"}
    )
    assert server.http.post("/v2/repository/models/canary/load").status_code == 400
    assert versions() == ["1", "2"]
    write_repository(folder, {"canary/model.toml": "default_version = 2"})
    server.http.post("/v2/repository/models/canary/load")
    assert versions() == ["2", "2"]
