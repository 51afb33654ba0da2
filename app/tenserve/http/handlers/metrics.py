"""Prometheus metrics, read from the service's own counters when they are scraped."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Literal, NamedTuple

from tenserve.errors import REASONS
from tenserve.http.exchange import Exchange, Reply
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.entries import Entry, State
from tenserve.serving.service import Service
from tenserve.serving.statistics import Histogram

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_HISTOGRAMS: dict[str, tuple[str, Callable[[Entry], Histogram]]] = {
    "request_duration_seconds": ("Time to answer a request.", lambda e: e.statistics.successes),
    "queue_duration_seconds": ("Time that a request waited.", lambda e: e.statistics.queueing),
    "batch_size": ("Rows in a run.", lambda e: e.statistics.batch_sizes),
}
_GAUGES: dict[str, tuple[str, Callable[[Entry], float]]] = {
    "model_ready": ("1 if the model is served.", lambda e: e.can_answer),
    "model_stale": (
        "1 if the model is served although its newest file failed to load.",
        lambda e: e.state is State.STALE,
    ),
    "queue_depth": ("Requests waiting.", lambda e: e.model.waiting if e.model else 0),
    "runs_in_progress": ("Runs on worker threads.", lambda e: e.model.running if e.model else 0),
    "sequences": (
        "Sequences in progress.",
        lambda e: len(e.model.sequences or ()) if e.model else 0,
    ),
    "model_private_bytes": (
        "Memory that the model holds in this process alone.",
        lambda e: e.model.memory.private if e.model else 0,
    ),
    "model_mapped_bytes": (
        "Memory that the model holds in mapped files.",
        lambda e: e.model.memory.mapped if e.model else 0,
    ),
    "model_memory_bytes": (
        "Size of the model's weights.",
        lambda e: e.model.metadata.parameter_bytes if e.model else 0,
    ),
}
# A request that names no model is not counted against one.
_OUTCOMES = [reason for reason in REASONS if reason != "not_found"]


class Sample(NamedTuple):
    suffix: str
    labels: dict[str, str]
    value: float


class Family(NamedTuple):
    name: str
    meaning: str
    kind: Literal["counter", "gauge", "histogram"]
    samples: list[Sample]


async def metrics(service: Service, _: Exchange) -> Reply:
    """Prometheus metrics."""
    text = await asyncio.to_thread(_render, list(_collect(service)))
    return Reply(text, [(b"content-type", MEDIA_TYPE.encode())])


def _collect(service: Service) -> Iterable[Family]:
    """Every value at one moment. Labels come from the repository, never from a request."""
    entries = [
        ({"model": name, "version": str(number)}, entry)
        for name, number, entry in service.catalog.entries()
    ]
    for name, (meaning, histogram_of) in _HISTOGRAMS.items():
        samples = [s for labels, entry in entries for s in _buckets(labels, histogram_of(entry))]
        yield Family(name, meaning, "histogram", samples)
    for name, (meaning, value_of) in _GAUGES.items():
        yield Family(name, meaning, "gauge", [Sample("", at, value_of(e)) for at, e in entries])

    yield from _generation([(labels, e.model) for labels, e in entries if e.model])

    # Counters start at 0, or a rate would miss the first error.
    requests = []
    for labels, entry in entries:
        statistics = entry.statistics
        counts = {"ok": statistics.successes.count, **dict.fromkeys(_OUTCOMES, 0)}
        for outcome, count in (counts | statistics.failure_reasons).items():
            requests.append(Sample("_total", labels | {"outcome": outcome}, count))
    yield Family("requests", "Inference requests, by outcome.", "counter", requests)
    refusals = [Sample("_total", {"reason": r}, count) for r, count in service.refusals.items()]
    yield Family("refusals", "Error replies of all routes.", "counter", refusals)
    for name, meaning, value in (
        ("requests_in_flight", "Inference requests.", service.requests_in_flight),
        ("pending_bytes", "Bytes of requests in progress.", service.budget.held),
    ):
        yield Family(name, meaning, "gauge", [Sample("", {}, value)])


def _generation(models: list[tuple[dict[str, str], ServedModel]]) -> Iterable[Family]:
    first: list[Sample] = []
    later: list[Sample] = []
    tokens, cache = [], []
    for labels, model in models:
        if model.generations is None:
            continue
        statistics = model.statistics
        first += _buckets(labels, statistics.first_tokens)
        later += _buckets(labels, statistics.next_tokens)
        counts = {
            "prompt": statistics.prompt_tokens,
            "reused": statistics.reused_tokens,
            "generated": statistics.first_tokens.count + statistics.next_tokens.count,
        }
        tokens += [Sample("_total", labels | {"kind": kind}, n) for kind, n in counts.items()]
        use = model.generations.generator.cache._asdict()
        cache += [Sample("", labels | {"state": state}, size) for state, size in use.items()]
    yield Family("time_to_first_token_seconds", "From a request to a token.", "histogram", first)
    yield Family("time_per_output_token_seconds", "From a token to the next.", "histogram", later)
    yield Family("tokens", "Tokens of prompts and of answers.", "counter", tokens)
    yield Family("kv_cache_bytes", "The key/value cache.", "gauge", cache)


def _buckets(labels: dict[str, str], histogram: Histogram) -> Iterable[Sample]:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
        yield Sample("_bucket", labels | {"le": bound}, count)
    yield Sample("_count", labels, histogram.count)
    yield Sample("_sum", labels, histogram.total)


def _render(families: list[Family]) -> bytes:
    from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest

    class Collected:
        def collect(self) -> Iterable[Metric]:
            for name, meaning, kind, samples in families:
                metric = Metric(f"tenserve_{name}", meaning, kind)
                for suffix, labels, value in samples:
                    metric.add_sample(metric.name + suffix, labels, value)
                yield metric
            yield from PROCESS_COLLECTOR.collect()

    return generate_latest(Collected())
