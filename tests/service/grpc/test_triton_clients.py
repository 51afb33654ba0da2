"""A Triton repository over gRPC, through Triton's own clients and its own message classes."""

import asyncio
import inspect
import queue
import shutil
import ssl
import subprocess

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tenserve.grpc import schema
from tenserve.wire.datatypes import DTYPES
from tests.support.calls import metric, statistics
from tests.support.commands import command
from tests.support.grpc_calls import grpc_address, tensors
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import MODELS, full_batches
from tests.support.triton_repository import ACCUMULATOR, ADD, FILES, write_repository

TYPED = {
    "BOOL": ("bool", [True, False]),
    "INT8": ("int", [-128, 127]),
    "INT64": ("int64", [-(2**63), 2**63 - 1]),
    "UINT16": ("uint", [0, 65535]),
    "UINT64": ("uint64", [0, 2**64 - 1]),
    "FP32": ("fp32", [0.5, np.inf]),
    "FP64": ("fp64", [0.1, -1e300]),
    "BYTES": ("bytes", [b"", "é".encode()]),
}
OURS = {
    **{f"echo-{datatype}.onnx": MODELS[f"echo-{datatype}"] for datatype in (*TYPED, "FP16")},
    "pair.onnx": ADD,
    "pair.toml": full_batches(4),
    "sum.onnx": ACCUMULATOR,
    "sum.toml": 'state.total_in = "total_out"',
    "full.onnx": ACCUMULATOR,
    "full.toml": 'state.total_in = "total_out"\nmax_state_memory = 1',
    "halfway.toml": "[[steps]]\nmodel = 'sum'\ninputs = {x = 'x'}\noutputs = {y = 'm'}\n"
    "[[steps]]\nmodel = 'full'\ninputs = {x = 'm'}\noutputs = {y = 'y'}\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_repository(tmp_path_factory.mktemp("models"), FILES | OURS)
    with serving(folder, "--no-kernels", "--grpc-port", 0, "--access-log") as running:
        yield running
        wait_until(lambda: metric(running, "tenserve_pending_bytes") == 0, "all bytes to be freed")
        assert "Traceback" not in running.log
        assert "gRPC /inference.GRPCInferenceService/" in running.log


class Blocking:
    """The asyncio client, called as if it were the plain one."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        method = getattr(self._client, name)
        assert inspect.iscoroutinefunction(method)
        return lambda *arguments, **options: self._runner.run(method(*arguments, **options))


@pytest.fixture
def plain(server):
    with triton.InferenceServerClient(grpc_address(server)) as opened:
        yield opened


@pytest.fixture(params=["plain", "aio"])
def client(request, server):
    if request.param == "plain":
        yield request.getfixturevalue("plain")
        return

    async def connect():
        return triton_aio.InferenceServerClient(grpc_address(server))

    with asyncio.Runner() as runner:
        blocking = Blocking(runner, runner.run(connect()))
        yield blocking
        blocking.close()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(grpc_address(server)) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def echo_request(datatype, shape=(1, 2), raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(
        model_name=f"echo-{datatype}", inputs=[tensor], raw_input_contents=raw
    )


def test_health_and_descriptions(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ranker") and not client.is_model_ready("ranker", "3")
    assert "sequence" in client.get_server_metadata().extensions
    metadata = client.get_model_metadata("ranker")
    assert (metadata.versions, metadata.inputs[0].shape) == (["1", "2"], [-1, 3])
    config = client.get_model_config("ranker", as_json=True)["config"]
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["3"]}]
    assert config["dynamic_batching"] == {"max_queue_delay_microseconds": "100"}
    first_step = client.get_model_config("both").config.ensemble_scheduling.step[0]
    assert dict(first_step.output_map) == {"sum": "OUT"}
    state = client.get_model_config("accumulate").config.sequence_batching.state[0]
    assert state.input_name == "total_in"


def test_versions_labels_a_reshape_and_an_ensemble(client):
    row = tensors(x=[[1, 3, 2]])
    reply = client.infer("ranker", row, request_id="é").get_response()
    assert (reply.model_version, reply.id) == ("2", "é")
    assert client.infer("ranker", row, model_version="1").as_numpy("y").tolist() == [[1, 3, 2]]
    assert refusal(client.infer, "ranker", row, model_version="3")[0] == "NOT_FOUND"
    best = client.infer("ranker", row, outputs=[triton.InferRequestedOutput("y", class_count=1)])
    assert best.as_numpy("y").tolist() == [[b"6.000000:1:dog"]]
    assert client.infer("negate", tensors(x=[[1], [2]])).as_numpy("y").tolist() == [[-1], [-2]]
    assert client.infer("both", tensors(IN=[[1, 2, 3]])).as_numpy("OUT").tolist() == [[3, 6, 9]]


@pytest.mark.parametrize("sequence", [7, "seven"])
def test_a_stateful_model(client, sequence):
    def add(x, **flags):
        result = client.infer("accumulate", tensors(x=[[x]]), sequence_id=sequence, **flags)
        return result.as_numpy("y").item()

    assert [add(1, sequence_start=True), add(2), add(3, sequence_end=True)] == [101, 103, 106]
    status, text = refusal(add, 4)
    assert (status, "START flag" in text) == ("INVALID_ARGUMENT", True)


def test_a_step_that_may_have_changed_state_has_no_status_that_clients_retry(plain):
    step = {"inputs": tensors(x=[[1]]), "sequence_id": "retried", "sequence_start": True}
    assert refusal(plain.infer, "halfway", **step)[0] == "ABORTED"


def test_the_repository_and_statistics(client):
    client.unload_model("embed")
    index = {model.name: model for model in client.get_model_repository_index().models}
    assert (index["embed"].state, "python" in index["tokenize"].reason) == ("UNAVAILABLE", True)
    assert refusal(client.load_model, "embed", config="{}")[0] == "INVALID_ARGUMENT"
    client.load_model("embed")
    (before,) = client.get_inference_statistics("embed").model_stats
    client.infer("embed", tensors(ids=np.int64([[1], [2]])), priority=1, timeout=10**9)
    (after,) = client.get_inference_statistics("embed").model_stats
    assert after.inference_count - before.inference_count == 2
    assert after.inference_stats.success.ns > before.inference_stats.success.ns
    assert len(client.get_inference_statistics().model_stats) > 5


def test_extensions_that_are_lacking_say_so(client):
    status, text = refusal(client.get_system_shared_memory_status)
    assert (status, "system_shared_memory" in text) == ("UNIMPLEMENTED", True)
    assert refusal(client.get_log_settings)[0] == "UNIMPLEMENTED"
    shared = triton.InferInput("x", [1, 3], "FP32").set_shared_memory("region", 12)
    assert "shared memory" in refusal(client.infer, "ranker", [shared])[1]


@pytest.mark.parametrize("columns", [0, 3, 2**21])
def test_raw_tensors_of_any_size(plain, columns):
    x = np.arange(2 * columns, dtype=np.float32).reshape(2, columns)
    result = plain.infer("echo-FP32", tensors(x=x), compression_algorithm="gzip" * (columns == 3))
    np.testing.assert_array_equal(result.as_numpy("y"), x, strict=True)


@pytest.mark.parametrize("datatype", TYPED)
def test_typed_contents_are_answered_raw(stub, datatype):
    field, values = TYPED[datatype]
    reply = stub.ModelInfer(echo_request(datatype, **{f"{field}_contents": values}))
    expected = np.array([values], DTYPES[datatype])
    np.testing.assert_array_equal(triton.InferResult(reply).as_numpy("y"), expected, strict=True)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (echo_request("INT8", int_contents=[1, 128]), "cannot hold 128"),
        (echo_request("FP32", fp64_contents=[1, 2]), "2 elements in fp32_contents"),
        (echo_request("FP16", fp32_contents=[1, 2]), "needs raw_input_contents"),
        (echo_request("BYTES", bytes_contents=[b"", b"\xff"]), "UTF-8"),
        (echo_request("FP32", raw=[bytes(8)], fp32_contents=[1, 2]), "both"),
        (echo_request("FP32", raw=[bytes(8)] * 2), "one entry for each"),
        (echo_request("FP32", raw=[bytes(7)]), "takes 8 bytes"),
        (echo_request("FP32", shape=(-1, -2), raw=[bytes(8)]), "shape of input 'x'"),
        ({"model_name": "add", "parameters": {"priority": {"string_param": "x"}}}, "priority"),
        ({"model_name": "add"}, "missing input"),
        (b"\xff", "not valid protobuf"),
        (echo_request("FP32", raw=[bytes(2**16)]).SerializeToString()[:-1], "not valid protobuf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_fault(channel, message, words):
    message = service_pb2.ModelInferRequest(**message) if isinstance(message, dict) else message
    data = message if isinstance(message, bytes) else message.SerializeToString()
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


def test_requests_of_a_stream_share_a_batch_and_a_failure_does_not_end_it(server, plain):
    replies = queue.Queue()
    plain.start_stream(lambda result, error: replies.put(error or result))
    plain.async_stream_infer("absent", tensors(x=[[1]]))
    assert "absent" in replies.get(timeout=PATIENCE).message()
    for n in range(4):
        plain.async_stream_infer("pair", tensors(a=[[n] * 3], b=[[1] * 3]), request_id=str(n))
    results = [replies.get(timeout=PATIENCE) for _ in range(4)]
    sums = {result.get_response().id: result.as_numpy("sum")[0, 0] for result in results}
    assert sums == {"0": 1, "1": 2, "2": 3, "3": 4}
    assert results[0].get_response().parameters["triton_final_response"].bool_param
    assert statistics(server, "pair")["execution_count"] == 1


def test_a_stream_may_ask_to_end_at_its_first_error(stub):
    requests = [service_pb2.ModelInferRequest(model_name="absent", id="first")] * 3
    replies = list(stub.ModelStreamInfer(iter(requests)))
    assert [reply.infer_response.id for reply in replies] == ["first"] * 3
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")]))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_sequences_on_a_stream_keep_their_order(server):
    """Large steps are decoded on a thread, so small ones would otherwise overtake them."""
    steps = 150

    async def requests():
        for n in range(steps):
            for name in ("a", "b"):
                yield {
                    "model_name": "accumulate",
                    "inputs": tensors(x=[[n]]),
                    "request_id": name,
                    "sequence_id": name,
                    "sequence_start": n == 0,
                    "sequence_end": n == steps - 1,
                    "parameters": {"padding": "x" * 2**18} if n % 50 == 0 else None,
                }

    async def stream():
        totals = {"a": [], "b": []}
        async with triton_aio.InferenceServerClient(grpc_address(server)) as client:
            async for result, error in client.stream_infer(requests()):
                assert error is None
                totals[result.get_response().id].append(result.as_numpy("y").item())
        return totals

    expected = (100 + np.cumsum(range(steps))).tolist()
    assert asyncio.run(stream()) == {"a": expected, "b": expected}


def test_standard_health_and_reflection(channel):
    serving_status = b"\x08\x01"
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == serving_status
    assert next(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")) == serving_status
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "inference.GRPCInferenceService" in database.get_services()
    found = descriptor_pool.DescriptorPool(database).FindServiceByName(schema.INFERENCE.full_name)
    assert found.methods_by_name["ModelStreamInfer"].server_streaming


def test_every_field_has_the_name_number_and_type_that_triton_gives_it():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            for trait in ("number", "type", "is_repeated"):
                assert getattr(field, trait) == getattr(twin, trait), field.full_name
            if field.message_type:
                compare(field.message_type, twin.message_type)

    triton_methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    assert len(schema.INFERENCE.methods) == 12
    for method in schema.INFERENCE.methods:
        compare(method.input_type, triton_methods[method.name].input_type)
        compare(method.output_type, triton_methods[method.name].output_type)


def test_a_port_in_use_is_explained(server):
    port = grpc_address(server).rpartition(":")[2]
    result = command("serve", "--port", 0, "--grpc-port", port)
    assert (result.returncode, "cannot listen for gRPC" in result.stderr) == (1, True)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_client_certificates(tmp_path):
    pem = str(tmp_path / "key-and-certificate.pem")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names, "-keyout", pem, "-out", pem], check=True)
    trust = ssl.create_default_context(cafile=pem)
    trust.load_cert_chain(pem)
    with serving(
        "--grpc-port", 0, "--ssl-certfile", pem, "--ssl-ca-certs", pem, verify=trust
    ) as server:

        def is_ready(**options):
            with triton.InferenceServerClient(grpc_address(server), **options) as client:
                return client.is_server_ready()

        assert is_ready(ssl=True, root_certificates=pem, private_key=pem, certificate_chain=pem)
        assert refusal(is_ready, ssl=True, root_certificates=pem)[0] == "UNAVAILABLE"
        assert refusal(is_ready)[0] == "UNAVAILABLE"
