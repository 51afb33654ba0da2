"""OpenTelemetry traces. It needs the `otel` extra, and is imported only if an endpoint is set."""

import asyncio
import os
import threading
import time

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenserve.errors import DeadlineExceeded, ServiceError, SlowSender, Unavailable
from tenserve.serving.calls import Caller
from tenserve.serving.statistics import Usage

_FLUSH_SECONDS = 3
# The offset between the clocks is kept, so that spans stay in order, until the date is stepped.
_CLOCK_STEP_NS = 100_000_000
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    """Makes a span for each request. Its stages are added at its end, from the times it kept."""

    def __init__(self) -> None:
        """Raises `ValueError` if a variable cannot be used."""
        named = Resource.create({SERVICE_NAME: "tenserve"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("tenserve")
        self._epoch_offset = _epoch_offset()

    def begin(self, caller: Caller, arrived: float, parent: Span | None) -> Span:
        """Start a request's span under its caller's or, for a pipeline's step, under `parent`."""
        if abs((offset := _epoch_offset()) - self._epoch_offset) > _CLOCK_STEP_NS:
            self._epoch_offset = offset
        if parent is not None:
            name, kind, context = "step", SpanKind.INTERNAL, set_span_in_context(parent)
        else:
            headers = {key: caller.headers.get(key.encode(), b"") for key in _PROPAGATOR.fields}
            context = _PROPAGATOR.extract({k: v.decode("latin-1") for k, v in headers.items() if v})
            name, kind = caller.operation, SpanKind.SERVER
        return self._tracer.start_span(name, context, kind, start_time=self._epoch_ns(arrived))

    def add_stages(self, span: Span, usage: Usage) -> None:
        """Add the spans `queue` and `run`. With several runs, each span shows their total."""
        if span.is_recording() and usage.last_answered:
            started = usage.first_queued + usage.seconds_queued
            ended = min(started + usage.seconds_computed, usage.last_answered)
            context = set_span_in_context(span)
            for name, start, end in ("queue", usage.first_queued, started), ("run", started, ended):
                stage = self._tracer.start_span(name, context, start_time=self._epoch_ns(start))
                stage.end(self._epoch_ns(max(start, end)))

    def end(self, span: Span, attributes: dict[str, str | int], error: ServiceError | None) -> None:
        """End a span. By OpenTelemetry's conventions, only the server's faults are errors."""
        span.set_attributes(attributes | {"tenserve.outcome": error.reason if error else "ok"})
        if error and _is_server_fault(error):
            span.set_attribute("error.type", error.reason)
            span.set_status(StatusCode.ERROR)
        span.end(self._epoch_ns(time.monotonic()))

    async def close(self) -> None:
        """Send the last spans, without waiting long for a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_SECONDS)

    def _epoch_ns(self, monotonic: float) -> int:
        return self._epoch_offset + round(monotonic * 1e9)


def _epoch_offset() -> int:
    return time.time_ns() - time.monotonic_ns()


def _exporter() -> SpanExporter:
    variables = (f"OTEL_EXPORTER_OTLP_{name}" for name in ("TRACES_PROTOCOL", "PROTOCOL"))
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")


def _is_server_fault(error: ServiceError) -> bool:
    is_late = isinstance(error, DeadlineExceeded) and not isinstance(error, SlowSender)
    return is_late or isinstance(error, Unavailable) or error.reason == ServiceError.reason
