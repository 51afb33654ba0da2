import gzip
import json
import zlib

import numpy as np
import pytest

from tests.support.calls import predict

LENGTH = "inference-header-content-length"
ROW = np.float32([1, 2, 3]).tobytes()
TEXT = '{"inputs": {"x": [[1, 2, 3]]}}'


def tensor(**changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | changes
    return {key: value for key, value in fields.items() if value is not None}


def infer(server, model, *inputs, binary=None, **rest):
    text = json.dumps({"inputs": inputs, **rest}).encode()
    headers = {} if binary is None else {LENGTH: str(len(text))}
    body = text + (binary or b"")
    return server.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)


def test_infer_answers_in_the_protocols_form(server):
    response = infer(server, "double", tensor(), id="a1", outputs=[{"name": "z"}], extra=1)
    assert response.headers["content-type"] == "application/json"
    assert response.json() == {
        "model_name": "double",
        "model_version": "1",
        "id": "a1",
        "outputs": [{"name": "z", "datatype": "FP32", "shape": [1, 3], "data": [2, 4, 6]}],
    }


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (TEXT.encode(), {"content-type": "application/x-www-form-urlencoded"}),
        (TEXT.encode("utf-8-sig"), {}),
        (f"{TEXT}\r\n".encode("utf-16"), {"content-type": "text/plain"}),
        (TEXT.encode("utf-16-be"), {}),
        (json.dumps(json.loads(TEXT), indent=2).encode(), {}),
        (gzip.compress(TEXT.encode()), {"content-encoding": "GZIP"}),
        (zlib.compress(TEXT.encode()), {"content-encoding": "deflate"}),
        ([TEXT[:9].encode(), TEXT[9:].encode()], {}),
        (TEXT.encode(), {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}),
    ],
    ids=[
        "form",
        "bom",
        "powershell",
        "utf-16-be",
        "indented",
        "gzip",
        "deflate",
        "chunked",
        "java",
    ],
)
def test_bodies_as_people_send_them(server, body, headers):
    response = server.http.post("/v2/models/double/predict", content=body, headers=headers)
    assert response.json()["outputs"]["y"] == [[2, 4, 6]]


@pytest.mark.parametrize("changes", [{"data": [[1, 2, 3]]}, {"datatype": "fp32"}])
def test_lenient_tensors(server, changes):
    assert infer(server, "double", tensor(**changes)).json()["outputs"][0]["data"] == [2, 4, 6]


@pytest.mark.parametrize(("shape", "data"), [([], [3]), ([1], [3]), ([], 3)])
def test_scalars(server, shape, data):
    by = tensor(name="by", shape=shape, data=data)
    response = infer(server, "scale", tensor(shape=[1, 2], data=[1, 2]), by)
    assert response.json()["outputs"][0]["data"] == [3, 6]


def sized(size):
    return tensor(data=None, parameters={"binary_data_size": size})


@pytest.mark.parametrize(
    ("inputs", "rest", "words"),
    [
        ([tensor(name="q")], {}, ["no input 'q'", "are 'x'"]),
        ([], {}, ["missing input 'x'", "float32[n, 3]"]),
        ([tensor(), tensor()], {}, ["'x' is given twice"]),
        ([tensor(datatype="INT64")], {}, ["'x' must be FP32", "INT64"]),
        ([tensor(datatype="float")], {}, ["'x' must be FP32", "float"]),
        ([tensor(shape=[3])], {}, ["'x' must have rank 2", "got rank 1"]),
        ([tensor(shape=[3, 1])], {}, ["'x' must have size 3 on axis 1", "[3, 1]"]),
        ([tensor(shape=[2, 3])], {}, ["'x'", "6 elements", "got 3"]),
        ([tensor(shape=[2, 3], data=[[1, 2]] * 3)], {}, ["'x'", "nested as [3, 2]"]),
        ([tensor(shape=[-1, 3])], {}, ["shape[0]", ">= 0"]),
        ([tensor(data=None)], {}, ["'x' must have either data"]),
        ([sized(8)], {"binary": ROW[:8]}, ["'x'", "takes 12 bytes", "got 8"]),
        ([sized(12)], {"binary": ROW[:8]}, ["'x'", "only 8 bytes"]),
        ([sized(12)], {"binary": ROW + b"!"}, ["1 bytes follow"]),
        ([tensor()], {"outputs": [{"name": "nope"}]}, ["nope", "'y', 'z'"]),
        ([tensor()], {"parameters": {"priority": "high"}}, ["priority"]),
        ([tensor()], {"parameters": {"sequence_id": 4}}, ["sequence extension"]),
        ([tensor(parameters={"shared_memory_region": "r"})], {}, ["shared memory"]),
    ],
)
def test_a_wrong_request_is_told_what_was_expected_and_what_came(server, inputs, rest, words):
    response = infer(server, "double", *inputs, **rest)
    assert response.status_code == 400
    assert all(word in response.json()["error"] for word in words), response.text


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "words"),
    [
        ("POST", "/v2/models/nope/infer", {}, 404, "no model 'nope'"),
        ("POST", "/v2/models/double/versions/2/infer", {}, 404, "no version '2'"),
        ("GET", "/v2/models/nope", {}, 404, "no model 'nope'"),
        ("GET", "/v3", {}, 404, "no route"),
        ("GET", "/v2/models/double/infer", {}, 405, "takes POST"),
        ("GET", "/v2/repository/index", {}, 405, "takes POST"),
        ("GET", "/v2/systemsharedmemory/status", {}, 404, "system_shared_memory extension"),
        ("POST", "/v2/models/double/generate", {}, 404, "generate extension"),
        ("GET", "/v2/models/double/nodes?limit=x", {}, 400, "limit"),
        ("GET", "/v2/models/double/nodes/-1", {}, 404, "has nodes 0 to"),
        ("GET", "/v2/models/embed/example?dim=n=99999&dim=t=99999", {}, 400, "16 MiB"),
        ("GET", "/console/..%2fsettings.py", {}, 404, "no route"),
        ("POST", "/v2/models/double/predict", {}, 400, "it is empty"),
        ("POST", "/v2/models/double/predict", {"content": "{'a'}"}, 400, "not valid JSON"),
        ("POST", "/v2/models/double/predict", {"json": {"x": [1]}}, 400, "unknown field `x`"),
        ("POST", "/v2/models/double/infer", {"headers": {LENGTH: "9"}}, 400, "from 0 to 0"),
        ("POST", "/v2/models/double/infer", {"headers": {"content-encoding": "br"}}, 415, "'br'"),
        (
            *("POST", "/v2/models/double/predict"),
            {"content": gzip.compress(TEXT.encode())[:-4], "headers": {"content-encoding": "gzip"}},
            *(400, "cut short"),
        ),
    ],
)
def test_every_failure_has_the_same_form(server, method, path, options, status, words):
    response = server.http.request(method, path, **options)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert words in response.json()["error"]
    assert response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        ("echo-BYTES", {"x": [["é", "null"]]}, {"y": [["é", "null"]]}),
        ("echo-INT64", {"x": [[2**63 - 1, 2.0]]}, {"y": [[2**63 - 1, 2]]}),
        ("double", {"x": []}, {"y": [], "z": []}),
        ("zip", {"x": [[0.25, 0.75]]}, {"y": [{"no": 0.25, "yes": 0.75}]}),
        ("vectorize", {"x": {"b": 2}}, {"y": [[0, 2]]}),
        ("sequence", {"x": [[1], [2, 3]]}, {"y": [[1], [2, 3]], "length": 2}),
        ("optional", {"x": [1, 2]}, {"given": True}),
        ("optional", {"x": None}, {"given": False}),
        ("optional", {}, {"given": False}),
    ],
)
def test_predict_takes_every_kind_of_value(server, model, inputs, outputs):
    assert predict(server, model, inputs).json() == {"outputs": outputs}


def test_an_rten_model_takes_the_types_that_its_original_took(server):
    mask = tensor(name="mask", datatype="BOOL", data=[True, False, True])
    response = infer(server, "narrowed", tensor(datatype="INT64"), mask)
    assert response.json()["outputs"][0]["data"] == [1, -2, 3]
    response = predict(server, "narrowed", {"x": [[1, 2, 3]], "mask": [[False, True, True]]})
    assert response.json()["outputs"]["y"] == [[-1, 2, 3]]
    response = infer(server, "narrowed", tensor(datatype="INT64", data=[1, 2, 2**31]), mask)
    assert "cannot hold 2147483648" in response.json()["error"]


def test_non_finite_values_come_back_as_they_went(server):
    response = predict(server, "echo-FP32", {"x": [[np.nan, np.inf, -np.inf]]})
    assert response.text == '{"outputs":{"y":[[NaN,Infinity,-Infinity]]}}'


def test_zipmap_is_a_matrix_with_labels_in_the_metadata(server):
    (output,) = infer(server, "zip", tensor(shape=[2, 2], data=[1, 0, 0.5, 0.5])).json()["outputs"]
    assert output == {"name": "y", "datatype": "FP32", "shape": [2, 2], "data": [1, 0, 0.5, 0.5]}
    (described,) = server.http.get("/v2/models/zip").json()["outputs"]
    assert (described["shape"], described["labels"]) == ([-1, 2], ["no", "yes"])


def test_a_sequence_is_stacked_on_infer(server):
    stacked, length = infer(server, "sequence", tensor(shape=[3, 1])).json()["outputs"]
    assert (stacked["shape"], stacked["data"], length["data"]) == ([3, 1], [1, 2, 3], [3])
    assert "needs /predict" in infer(server, "vectorize", tensor()).json()["error"]


def test_a_raw_body_is_the_one_input(server):
    response = server.http.post("/v2/models/double/infer", content=ROW, headers={LENGTH: "0"})
    binary = response.content[int(response.headers[LENGTH]) :]
    assert np.frombuffer(binary, np.float32).tolist() == [2, 4, 6, 2, 4, 6]


@pytest.mark.parametrize(
    ("offer", "encoding"),
    [
        ("gzip", "gzip"),
        ("deflate", "deflate"),
        ("gzip, deflate, br", None),
        ("gzip;q=0", None),
        ("br, gzip;q=0.5, identity;q=0", "gzip"),
    ],
)
def test_answers_are_compressed_on_request(server, offer, encoding):
    response = predict(server, "double", {"x": [[1, 2, 3]]}, {"accept-encoding": offer})
    assert response.headers.get("content-encoding") == encoding
    assert response.json()["outputs"]["y"] == [[2, 4, 6]]


def test_large_tensors_make_the_round_trip(server):
    x = np.random.default_rng(0).standard_normal((3, 60_000)).astype(np.float32)
    answer = predict(server, "echo-FP32", {"x": x}).json()["outputs"]["y"]
    np.testing.assert_array_equal(np.float32(answer), x)


def test_intermediate_values_and_weights_can_be_outputs(server):
    outputs = predict(server, "double", {"x": [[1, 2, 3]]}, outputs=["inner", "w"]).json()[
        "outputs"
    ]
    assert outputs == {"inner": [[2, 4, 6]], "w": (2 * np.eye(3)).tolist()}


def test_a_run_reports_its_times_and_its_first_nan(server):
    parameters = {"profile": True, "trace_nan": True}
    answer = predict(server, "root", {"x": [-1]}, parameters=parameters).json()
    assert (answer["first_nan"]["name"], answer["first_nan"]["kind"]) == ("root", "nan")
    assert [node["op_type"] for node in answer["profile"]["nodes"]] == ["Sqrt", "Neg"]
    reports = infer(server, "root", tensor(shape=[3]), parameters=parameters).json()["parameters"]
    assert json.loads(reports["first_nan"]) is None
    assert json.loads(reports["profile"])["seconds"] > 0


def test_nodes_are_filtered_and_paged(server):
    page = server.http.get("/v2/models/double/nodes?op=matmul&offset=1&limit=5").json()
    assert (page["total"], [node["op_type"] for node in page["nodes"]]) == (2, ["MatMul"])
    (found,) = server.http.get("/v2/models/double/nodes?kind=value&name=inn").json()["nodes"]
    assert server.http.get(f"/v2/models/double/versions/1/nodes/{found['id']}").json() == found


@pytest.mark.parametrize("model", ["embed", "echo-BYTES", "sequence", "vectorize", "optional"])
def test_the_example_runs(server, model):
    example = server.http.get(f"/v2/models/{model}/example").content
    assert server.http.post(f"/v2/models/{model}/predict", content=example).status_code == 200


@pytest.mark.parametrize(
    ("given", "kept"), [("trace-1", True), ("a b<", False), ("a" * 200, False)]
)
def test_a_plain_request_id_is_kept(server, given, kept):
    response = server.http.get("/v2/health/live", headers={"x-request-id": given})
    assert (response.headers["x-request-id"] == given) == kept
