"""Prometheus metrics, read from the service's own counters when they are scraped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

from fastapi import Response
from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from tenserve.http.app import Application
from tenserve.serving.repository.repository import Version
from tenserve.serving.statistics import Histogram

_LABELS = ["model", "version"]

_HISTOGRAMS: dict[str, tuple[str, Callable[[Version], Histogram]]] = {
    "request_duration_seconds": ("Time to answer a request.", lambda v: v.statistics.successes),
    "queue_duration_seconds": ("Time that a request waited.", lambda v: v.statistics.queueing),
    "batch_size": ("Rows in a run.", lambda v: v.statistics.batch_sizes),
}
_GAUGES: dict[str, tuple[str, Callable[[Version], float]]] = {
    "model_ready": ("1 if the model is served.", lambda v: v.model is not None),
    "model_stale": (
        "1 if the model is served although its newest file failed to load.",
        lambda v: v.model is not None and v.failed,
    ),
    "queue_depth": ("Requests waiting.", lambda v: len(v.model.queue) if v.model else 0),
    "runs_in_progress": ("Batches on worker threads.", lambda v: v.model.running if v.model else 0),
    "model_memory_bytes": (
        "Size of the model's weights.",
        lambda v: v.model.metadata.parameter_bytes if v.model else 0,
    ),
}


class MetricsResponse(Response):
    media_type = "text/plain; version=0.0.4; charset=utf-8"


def collect(service: Application) -> list[Metric]:
    """Labels come from the repository and from fixed lists, never from a request."""
    versions = [([name, str(number)], v) for name, number, v in service.repository.versions()]
    families: list[Metric] = []
    for name, (meaning, histogram_of) in _HISTOGRAMS.items():
        families.append(
            histograms := HistogramMetricFamily(f"tenserve_{name}", meaning, labels=_LABELS)
        )
        for labels, version in versions:
            histogram = histogram_of(version)
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            histograms.add_metric(labels, buckets, histogram.total)
    for name, (meaning, value_of) in _GAUGES.items():
        families.append(gauges := GaugeMetricFamily(f"tenserve_{name}", meaning, labels=_LABELS))
        for labels, version in versions:
            gauges.add_metric(labels, value_of(version))

    requests = CounterMetricFamily(
        "tenserve_requests", "Inference requests, by outcome.", labels=[*_LABELS, "outcome"]
    )
    for labels, version in versions:
        statistics = version.statistics
        for outcome, count in {
            "ok": statistics.successes.count,
            **statistics.failure_reasons,
        }.items():
            requests.add_metric([*labels, outcome], count)
    refusals = CounterMetricFamily(
        "tenserve_refusals", "Error replies of all routes.", labels=["reason"]
    )
    for reason, count in service.errors.items():
        refusals.add_metric([reason], count)
    return [
        *families,
        requests,
        refusals,
        GaugeMetricFamily(
            "tenserve_requests_in_flight", "Inference requests.", service.requests_in_flight
        ),
        GaugeMetricFamily(
            "tenserve_pending_bytes", "Bytes of requests in progress.", service.intake.pending_bytes
        ),
    ]


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*self.families, *PROCESS_COLLECTOR.collect()]


def render(families: list[Metric]) -> bytes:
    return generate_latest(_Collected(families))
