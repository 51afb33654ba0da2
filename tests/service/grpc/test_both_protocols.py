"""Access, overload, deadlines, bad neighbours and draining: each case runs over HTTP and gRPC."""

import json
import signal
import threading
from contextlib import ExitStack, closing, contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tenserve.wire.datatypes import datatype_of
from tests.support.calls import connect, metric, metrics, read_reply, statistics, wait_for_requests
from tests.support.grpc_calls import grpc_address
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import FOREVER, full_batches, write_models

SERVICE = "/inference.GRPCInferenceService"
API, ADMIN = {"x-api-key": "api"}, {"authorization": "Bearer admin"}
ENDLESS, ROW = {"steps": np.int64(FOREVER)}, {"x": np.float32([[1, 2, 3]])}
STATUSES = {
    "ok": (200, "OK"),
    "invalid": (400, "INVALID_ARGUMENT"),
    "unauthorized": (401, "UNAUTHENTICATED"),
    "forbidden": (403, "PERMISSION_DENIED"),
    "not_found": (404, "NOT_FOUND"),
    "too_large": (413, "RESOURCE_EXHAUSTED"),
    "unavailable": (503, "UNAVAILABLE"),
    "timeout": (504, "DEADLINE_EXCEEDED"),
}
OUTCOMES = {status: outcome for outcome, pair in STATUSES.items() for status in pair}
# Each action as an HTTP method and path, and as a gRPC method and its message.
ACTIONS = {
    "live": ("GET", "/v2/health/live", "ServerLive", {}),
    "metadata": ("GET", "/v2/models/double", "ModelMetadata", {"name": "double"}),
    "statistics": ("GET", "/v2/models/stats", "ModelStatistics", {}),
    "index": ("POST", "/v2/repository/index", "RepositoryIndex", {}),
    "load": (
        *("POST", "/v2/repository/models/double/load"),
        *("RepositoryModelLoad", {"model_name": "double"}),
    ),
}


class Http:
    """`start` gives a call in progress. Its `finish` gives the outcome and the first output."""

    def __init__(self, server):
        self.server = server

    def act(self, action, headers):
        method, path, _, _ = ACTIONS[action]
        return OUTCOMES[self.server.http.request(method, path, headers=headers).status_code]

    def is_ready(self):
        return self.server.is_ready()

    @contextmanager
    def start(self, model, inputs, headers=API, outputs=(), id="", **parameters):
        document = {
            "id": id,
            "inputs": [
                described(name, x) | {"data": x.ravel().tolist()} for name, x in inputs.items()
            ],
            "outputs": [{"name": name} for name in outputs],
            "parameters": parameters,
        }
        body = json.dumps(document).encode()
        fields = headers | {"host": "localhost", "connection": "close", "content-length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())

        def finish():
            status, reply = read_reply(caller)
            return OUTCOMES[status], reply["outputs"][0]["data"] if status == 200 else None

        with connect(self.server) as caller:
            caller.sendall(f"POST /v2/models/{model}/infer HTTP/1.1\r\n{head}\r\n".encode() + body)
            yield finish

    def close(self):
        pass


class Grpc:
    def __init__(self, server):
        self.server = server
        self.channel = grpc.insecure_channel(grpc_address(server))
        self.close = self.channel.close

    def act(self, action, headers):
        _, _, method, fields = ACTIONS[action]
        return OUTCOMES[self.call(method, fields, headers).code().name]

    def is_ready(self):
        return self.call("ServerReady", {}, {}).result().ready

    @contextmanager
    def start(self, model, inputs, headers=API, outputs=(), id="", deadline=None, **parameters):
        fields = {
            "id": id,
            "model_name": model,
            "inputs": [described(name, x) for name, x in inputs.items()],
            "raw_input_contents": [x.tobytes() for x in inputs.values()],
            "outputs": [{"name": name} for name in outputs],
            "parameters": {
                key: {"bool_param" if value is True else "int64_param": value}
                for key, value in parameters.items()
            },
        }

        def finish():
            if (outcome := OUTCOMES[call.code().name]) != "ok":
                return outcome, None
            reply = call.result()
            dtype = {"FP32": np.float32, "INT64": np.int64}[reply.outputs[0].datatype]
            return outcome, np.frombuffer(reply.raw_output_contents[0], dtype).tolist()

        call = self.call("ModelInfer", fields, headers, deadline)
        yield finish
        call.cancel()

    def call(self, method, fields, headers, deadline=None):
        reader = getattr(service_pb2, f"{method}Response").FromString
        data = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        return self.channel.unary_unary(f"{SERVICE}/{method}", None, reader).future(
            data, timeout=deadline or PATIENCE, metadata=list(headers.items())
        )


def described(name, x):
    return {"name": name, "datatype": datatype_of(x.dtype), "shape": x.shape}


def infer(client, *arguments, **options):
    with client.start(*arguments, **options) as finish:
        return finish()


@contextmanager
def all_workers_held(client):
    with client.start("count", ENDLESS), client.start("count", ENDLESS):
        wait_for_requests(client.server, running=2, queued=0)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "count", "double", "embed", "grow")
    (folder / "embed.toml").write_text(full_batches(3))
    flags = """--grpc-port 0 --no-kernels --threads 1 --run-timeout 1000 --read-timeout 3
        --max-queue-size 3 --max-queue-ms 1000000000 --max-body-size 1MiB
        --max-pending-bytes 12MiB --api-key api --admin-key admin"""
    with serving(folder, *flags.split()) as running:
        yield running


@pytest.fixture(params=[Http, Grpc], ids=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(protocol, server):
    server.http.headers.update(API)
    with closing(protocol(server)) as opened:
        yield opened
        server.http.headers.update(API)
        wait_for_requests(server, running=0, queued=0)
        wait_until(lambda: metric(server, "tenserve_pending_bytes") == 0, "all bytes to be freed")
        assert infer(opened, "count", {"steps": np.int64(3)}) == ("ok", [3])
    assert "Traceback" not in server.log


only_grpc = pytest.mark.parametrize("protocol", [Grpc], ids=["grpc"])


@pytest.mark.parametrize(
    ("headers", "health", "use", "admin"),
    [
        ({}, "ok", "unauthorized", "unauthorized"),
        ({"authorization": "Bearer wrong"}, "ok", "unauthorized", "unauthorized"),
        (API, "ok", "ok", "forbidden"),
        (ADMIN, "ok", "ok", "ok"),
    ],
    ids=["no key", "wrong key", "api key", "admin key"],
)
def test_access(client, headers, health, use, admin):
    del client.server.http.headers["x-api-key"]
    found = {action: client.act(action, headers) for action in ACTIONS}
    assert found == dict.fromkeys(ACTIONS, use) | {"live": health, "load": admin}
    assert infer(client, "double", ROW, headers)[0] == use
    assert infer(client, "double", ROW, headers, outputs=["inner"])[0] == admin


def test_a_full_queue_refuses_at_once_and_hang_ups_empty_it(client):
    with all_workers_held(client):
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(client.start("count", ENDLESS))
            wait_for_requests(client.server, running=2, queued=3)
            assert infer(client, "count", {"steps": np.int64(1)})[0] == "unavailable"
            assert infer(client, "double", ROW) == ("ok", [2, 4, 6])
        wait_for_requests(client.server, running=2, queued=0)


def test_a_message_is_bounded_and_counted(client):
    assert infer(client, "double", ROW, id="x" * 2**21)[0] == "too_large"
    with client.start("count", ENDLESS, id="x" * 900_000):
        wait_for_requests(client.server, running=1, queued=0)
        assert metric(client.server, "tenserve_pending_bytes") >= 900_000


def test_a_timeout_fires_in_the_queue_and_in_a_run(client):
    with all_workers_held(client):
        assert infer(client, "count", ENDLESS, timeout=50_000)[0] == "timeout"
        wait_for_requests(client.server, running=2, queued=0)
    assert infer(client, "count", ENDLESS, timeout=200_000)[0] == "timeout"


def test_a_bad_neighbour_fails_alone(client):
    before = statistics(client.server, "embed")["inference_count"]
    with ExitStack() as stack:
        calls = [client.start("embed", {"ids": np.int64([[n]])}) for n in (1, 99, 2)]
        outcomes = [finish() for finish in list(map(stack.enter_context, calls))]
    assert outcomes == [("ok", [10]), ("invalid", None), ("ok", [20])]
    assert statistics(client.server, "embed")["inference_count"] == before + 2
    assert infer(client, "absent", ROW)[0] == "not_found"


@only_grpc
def test_grpcs_own_deadline_ends_a_run(client):
    with client.start("count", ENDLESS, deadline=1) as finish:
        assert finish()[0] == "timeout"
        wait_for_requests(client.server, running=0, queued=0)


@only_grpc
def test_cancelling_a_stream_ends_all_its_requests(client):
    step = service_pb2.ModelInferRequest(
        model_name="count",
        inputs=[described("steps", ENDLESS["steps"])],
        raw_input_contents=[ENDLESS["steps"].tobytes()],
    )
    call = client.channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
    stream = call(iter([step.SerializeToString()] * 3), metadata=list(API.items()))
    wait_for_requests(client.server, running=2, queued=1)
    stream.cancel()
    wait_for_requests(client.server, running=0, queued=0)


@only_grpc
def test_a_stream_that_is_not_read_is_ended_and_its_answers_are_freed(client):
    shape, answer_bytes = np.int64([512, 512]), 2**20
    step = service_pb2.ModelInferRequest(
        model_name="grow", inputs=[described("shape", shape)], raw_input_contents=[shape.tobytes()]
    )
    # With this option the client's library takes in little more than its caller has read.
    with grpc.insecure_channel(
        grpc_address(client.server), [("grpc.http2.bdp_probe", 0)]
    ) as channel:
        call = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        stream = call(iter([step.SerializeToString()] * 3), metadata=list(API.items()))
        wait_until(lambda: metric(client.server, "tenserve_pending_bytes") > 3 * answer_bytes)
        wait_until(lambda: metric(client.server, "tenserve_pending_bytes") < 2 * answer_bytes)
        with pytest.raises(grpc.RpcError, match="an answer was not read in 3"):
            list(stream)
        assert stream.code().name == "DEADLINE_EXCEEDED"


@only_grpc
def test_a_call_is_judged_before_its_message_arrives(client):
    over = threading.Event()

    def status(method, headers):
        never = iter(over.wait, True)
        call = client.channel.stream_stream(f"{SERVICE}/{method}")
        with pytest.raises(grpc.RpcError) as caught:
            list(call(never, metadata=list(headers.items())))
        return caught.value.code().name

    try:
        assert status("ModelStreamInfer", {}) == status("ModelInfer", {}) == "UNAUTHENTICATED"
        assert status("ModelInfer", API) == "DEADLINE_EXCEEDED"
    finally:
        over.set()


def test_admin_calls_without_keys_and_draining(tmp_path):
    """One server drains both protocols, since each start costs seconds."""
    folder = write_models(tmp_path, "count", "double", "embed")
    (folder / "embed.toml").write_text("batch_delay_ms = 3000")
    flags = "--grpc-port", 0, "--no-kernels", "--run-timeout", 1000, "--grace-period", 1000
    with serving(folder, *flags) as server, ExitStack() as stack:
        clients = [stack.enter_context(closing(protocol(server))) for protocol in (Http, Grpc)]
        for client in clients:
            assert client.act("load", {}) == "ok"
            assert client.act("load", {"x-forwarded-for": "192.0.2.1"}) == "forbidden"
        endless = [stack.enter_context(client.start("count", ENDLESS)) for client in clients]
        ids = {"ids": np.int64([[3]])}
        brief = [stack.enter_context(client.start("embed", ids)) for client in clients]
        admitted = "tenserve_requests_in_flight", "tenserve_request_duration_seconds_count"
        wait_until(lambda: sum(metrics(server, *admitted)) == 4, "all to be admitted")

        server.process.send_signal(signal.SIGINT)
        for client, finish in zip(clients, brief, strict=True):
            wait_until(lambda c=client: infer(c, "double", ROW)[0] == "unavailable", "a refusal")
            assert not client.is_ready()
            assert finish() == ("ok", [30])
        assert server.stop(signal.SIGINT) == 0
        assert [finish()[0] for finish in endless] == ["unavailable"] * 2
        assert "Traceback" not in server.log
