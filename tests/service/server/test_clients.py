import asyncio
import inspect

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import tenserve
from tenserve.wire.datatypes import DTYPES
from tests.support.server import PATIENCE

ROWS = np.float32([[1, 3, 2], [6, 5, 4]])


def sample(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([["", "é"], ["a,b", "NaN"]], object)
    if "INT" in datatype:
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1]], dtype)
    return np.array([[0.1, 0], [-np.inf, np.nan]]).astype(dtype)


def assert_equal(actual, expected):
    spell = np.vectorize(lambda item: item.decode() if isinstance(item, bytes) else str(item))
    assert actual.dtype == expected.dtype
    assert spell(actual).tolist() == spell(expected).tolist()


@pytest.fixture(params=["sync", "aio"])
def call(request, server):
    """Calls a method of tritonclient's HTTP client, or of its asyncio twin."""

    async def run(method, arguments, keywords):
        if request.param == "aio":
            async with triton_aio.InferenceServerClient(server.address) as client:
                result = getattr(client, method)(*arguments, **keywords)
                return await result if inspect.isawaitable(result) else result
        with triton.InferenceServerClient(server.address, network_timeout=PATIENCE) as client:
            return getattr(client, method)(*arguments, **keywords)

    return lambda method, *arguments, **keywords: asyncio.run(run(method, arguments, keywords))


def as_input(array, datatype="FP32", binary=True):
    return triton.InferInput("x", list(array.shape), datatype).set_data_from_numpy(array, binary)


def test_health_and_metadata(call):
    assert call("is_server_live") and call("is_server_ready") and call("is_model_ready", "double")
    assert not call("is_model_ready", "double", "2")
    assert "statistics" in call("get_server_metadata")["extensions"]
    metadata = call("get_model_metadata", "double", "1")
    assert (metadata["versions"], metadata["inputs"][0]["shape"]) == (["1"], [-1, 3])


@pytest.mark.parametrize(
    ("model", "batches", "dims"), [("double", True, [3]), ("scale", False, [-1, 2])]
)
def test_config_leaves_out_the_batch_axis_only_if_all_have_it(call, model, batches, dims):
    config = call("get_model_config", model)
    assert (config["max_batch_size"] > 0, config["input"][0]["dims"]) == (batches, dims)


def test_statistics_count_rows_runs_and_requests(call):
    def counts():
        (entry,) = call("get_inference_statistics", "double")["model_stats"]
        stages = [entry["inference_stats"][name]["count"] for name in ("success", "queue", "fail")]
        return np.array([entry["inference_count"], entry["execution_count"], *stages])

    before = counts()
    call("infer", "double", [as_input(ROWS)])
    with pytest.raises(InferenceServerException, match=r"\[400\].*must have rank 2"):
        call("infer", "double", [as_input(ROWS[0])])
    assert (counts() - before).tolist() == [2, 1, 1, 1, 1]
    assert len(call("get_inference_statistics")["model_stats"]) > 1


def test_repository(call):
    def state():
        return next(e["state"] for e in call("get_model_repository_index") if e["name"] == "spare")

    call("unload_model", "spare")
    assert (state(), call("is_model_ready", "spare")) == ("UNAVAILABLE", False)
    with pytest.raises(InferenceServerException, match="'config' is not supported"):
        call("load_model", "spare", config="{}")
    call("load_model", "spare")
    assert (state(), call("is_model_ready", "spare")) == ("READY", True)


@pytest.mark.parametrize(
    ("datatype", "binary"),
    [(name, binary) for name in DTYPES for binary in (True, False) if binary or name != "BF16"],
)
def test_every_datatype(call, datatype, binary):
    # Older releases of the client hold BF16 in float32.
    array = sample(datatype).astype(triton_to_np_dtype(datatype))
    outputs = [triton.InferRequestedOutput("y", binary)]
    result = call("infer", f"echo-{datatype}", [as_input(array, datatype, binary)], outputs=outputs)
    assert_equal(result.as_numpy("y"), array)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(call, algorithm):
    both = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
    result = call("infer", "double", [as_input(ROWS)], request_id="r", priority=1, **both)
    assert_equal(result.as_numpy("z"), ROWS * 2)
    assert result.get_response()["id"] == "r"


def test_classification(call):
    outputs = [triton.InferRequestedOutput(name, class_count=2) for name in "yz"]
    result = call("infer", "double", [as_input(ROWS)], outputs=outputs)
    assert result.as_numpy("y").tolist() == [
        [b"6.000000:1:dog", b"4.000000:2:eel"],
        [b"12.000000:0:cat", b"10.000000:1:dog"],
    ]
    assert result.as_numpy("z")[0, 0] == b"6.000000:1"


@pytest.fixture
def client(server):
    with tenserve.Client(server.url, trust_env=False) as opened:
        yield opened


@pytest.mark.parametrize("datatype", DTYPES)
def test_our_client_takes_every_datatype(client, datatype):
    assert_equal(client.infer(f"echo-{datatype}", {"x": sample(datatype)})["y"], sample(datatype))


@pytest.mark.parametrize("rows", [ROWS[:0], ROWS.astype(">f4"), np.asfortranarray(ROWS)])
def test_our_client_takes_any_layout(client, rows):
    outputs = client.infer("double", {"x": rows}, outputs=["z"], version=1)
    assert list(outputs) == ["z"]
    np.testing.assert_array_equal(outputs["z"], np.float32(rows) * 2, strict=True)


def test_our_client_manages_models(client):
    client.unload("spare")
    assert client.is_ready() and not client.is_ready("spare")
    client.load("spare")
    assert {"name": "spare", "version": "1", "state": "READY"} in client.index()
    assert client.metadata("spare")["batching"]["safe"]


@pytest.mark.parametrize(
    ("model", "inputs", "timeout", "error", "words"),
    [
        ("double", {"x": np.float64(ROWS)}, None, tenserve.InvalidRequest, "must be FP32"),
        ("no such", {}, None, tenserve.NotFound, "no model 'no such'"),
        ("count", {"steps": 2**60}, 0.05, tenserve.DeadlineExceeded, "timeout expired"),
    ],
)
def test_our_client_raises_typed_errors(client, model, inputs, timeout, error, words):
    with pytest.raises(error, match=words):
        client.infer(model, inputs, timeout=timeout)
