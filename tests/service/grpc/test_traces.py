"""OpenTelemetry traces of both protocols, as a collector on loopback receives them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.calls import predict
from tests.support.grpc_calls import grpc_address, tensors
from tests.support.server import serving
from tests.support.triton_repository import FILES, write_repository

CALLERS_SPAN = bytes.fromhex("00f067aa0ba902b7")
ROW = [[1, 2, 3]]


@contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector.server_port
        collector.shutdown()


@contextmanager
def grpc_collector(exports):
    export = grpc.unary_unary_rpc_method_handler(lambda data, _: exports.append(data) or b"")
    name = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers = [grpc.method_handlers_generic_handler(name, {"Export": export})]
    collector = grpc.server(ThreadPoolExecutor(1), handlers)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield port
    collector.stop(0)


def parent(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{CALLERS_SPAN.hex()}-{sampled:02x}"}


def attributes(holder):
    return {each.key: each.value.ListFields()[0][1] for each in holder.attributes}


def tree(spans, parent_id=CALLERS_SPAN):
    children = [span for span in spans if span.parent_span_id == parent_id]
    return sorted((span.name, tree(spans, span.span_id)) for span in children)


@pytest.mark.parametrize(
    ("protocol", "collector"), [("http/protobuf", http_collector), ("grpc", grpc_collector)]
)
def test_a_trace_runs_from_the_callers_span_down_to_the_run(tmp_path, protocol, collector):
    models = "ranker/", "add/", "both/"
    wanted = {name: file for name, file in FILES.items() if name.startswith(models)}
    folder, exports = write_repository(tmp_path, wanted), []
    with collector(exports) as port:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_SERVICE_NAME": "ranking",
        }
        with serving(folder, "--no-kernels", "--grpc-port", 0, env=env) as server:
            predict(server, "ranker", {"x": ROW}, parent(1))
            with triton.InferenceServerClient(grpc_address(server)) as client:
                client.infer("both", tensors(IN=ROW), headers=parent(2))
            predict(server, "absent", {"x": ROW}, parent(3))
            predict(server, "ranker", {"x": ROW}, parent(4), parameters={"timeout": 1})
            predict(server, "ranker", {"x": ROW}, parent(5, sampled=False))
            assert predict(server, "ranker", {"x": ROW}, {"traceparent": "nonsense"}).is_success
            assert server.stop() == 0

    traces = {}
    for export in map(ExportTraceServiceRequest.FromString, exports):
        (source,) = export.resource_spans
        assert attributes(source.resource)["service.name"] == "ranking"
        for span in source.scope_spans[0].spans:
            traces.setdefault(int.from_bytes(span.trace_id), []).append(span)
    assert 5 not in traces and len(traces) == 5

    stages = [("queue", []), ("run", [])]
    assert tree(traces[1]) == [("POST /v2/models/{name}/predict", stages)]
    steps = [("step", stages)] * 3
    assert tree(traces[2]) == [("inference.GRPCInferenceService/ModelInfer", steps)]
    queue, run, request = traces[1]
    times = [request.start_time_unix_nano, queue.start_time_unix_nano, run.start_time_unix_nano]
    times += [run.end_time_unix_nano, request.end_time_unix_nano]
    assert times == sorted(times)
    assert request.kind == Span.SPAN_KIND_SERVER
    assert (
        attributes(request).items() >= {"tenserve.model.version": "2", "tenserve.rows": 1}.items()
    )
    assert attributes(traces[2][-1])["rpc.status_code"] == "OK"
    for trace, status, code in (
        (3, 404, Status.STATUS_CODE_UNSET),
        (4, 504, Status.STATUS_CODE_ERROR),
    ):
        (span,) = traces[trace]
        assert (attributes(span)["http.response.status_code"], span.status.code) == (status, code)


def test_neither_extra_is_imported_unless_it_is_asked_for():
    program = """
import os, sys
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]
import tenserve, tenserve.host
tenserve.create_app()
sys.exit(" ".join({"grpc", "opentelemetry"} & sys.modules.keys()) or None)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
