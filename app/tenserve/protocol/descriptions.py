"""What the service says of its models: metadata, configuration and statistics."""

import re
from functools import cache
from importlib.metadata import version as distribution_version
from typing import Any, Literal, NotRequired, TypedDict

from tenserve.protocol.classification import class_labels
from tenserve.protocol.tensors import as_tensor_spec
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.config import PipelineStep
from tenserve.serving.repository.entries import Entry, State
from tenserve.serving.service import Service
from tenserve.serving.statistics import Tally
from tenserve.tasks.loading import TaskMetadata
from tenserve.wire.datatypes import datatype_of
from tenserve_engine import ValueSpec

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "statistics",
]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    """`datatype` and `shape` are as on /infer; `type` and `dims` are as the model has them."""

    name: str
    datatype: str
    shape: list[int]
    type: str
    dims: list[int | str | None] | None
    labels: NotRequired[list[int | str]]


class BatchingVerdict(TypedDict):
    safe: bool
    reason: str
    enabled: bool


class PackingVerdict(TypedDict):
    packs: bool
    reason: str
    enabled: bool


class ModelMetadata(TaskMetadata):
    name: str
    versions: list[str]
    version: str
    revision: str
    platform: str
    inputs: list[TensorMetadata]
    defaults: NotRequired[list[TensorMetadata]]
    outputs: list[TensorMetadata]
    batching: BatchingVerdict
    packing: PackingVerdict
    memory: dict[str, int]
    metadata: dict[str, Any]


class TensorConfig(TypedDict):
    name: str
    data_type: str
    dims: list[int]
    optional: NotRequired[bool]


class DynamicBatching(TypedDict):
    max_queue_delay_microseconds: int


class ModelConfiguration(TypedDict):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]
    dynamic_batching: NotRequired[DynamicBatching]
    sequence_batching: NotRequired[dict[str, Any]]
    ensemble_scheduling: NotRequired[dict[str, Any]]


class Duration(TypedDict):
    count: int
    ns: int


class BatchStatistics(TypedDict):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(TypedDict):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]
    queue_depth: int
    revision: str


class Statistics(TypedDict):
    model_stats: list[ModelStatistics]


class IndexEntry(TypedDict):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: NotRequired[str]


@cache
def server_metadata() -> ServerMetadata:
    version = distribution_version("tenserve")
    return {"name": "tenserve", "version": version, "extensions": _EXTENSIONS}


async def index_of(service: Service, *, only_ready: bool) -> list[IndexEntry]:
    index = []
    for name, version, entry in await service.repository.index():
        described = IndexEntry(name=name, version=str(version), state="UNAVAILABLE")
        if entry.model or entry.state is State.LOADING:
            described["state"] = "READY" if entry.model else "LOADING"
        if entry.reason:
            described["reason"] = entry.reason
        if entry.model or not only_ready:
            index.append(described)
    return index


def metadata_of(model: ServedModel, versions: list[str]) -> ModelMetadata:
    outputs = [_tensor(spec) for spec in _shown_outputs(model)]
    for output in outputs:
        if labels := class_labels(model, output["name"]):
            output["labels"] = labels
    verdict = model.engine.batching
    abilities = model.abilities.describe()
    metadata: ModelMetadata = {
        "name": model.name,
        "versions": versions,
        "version": model.version,
        "revision": model.revision,
        "platform": _platform(model),
        "inputs": [_tensor(spec) for spec in model.inputs],
        "outputs": outputs,
        "batching": {
            "safe": verdict.safe,
            "reason": verdict.reason,
            "enabled": verdict.safe and bool(model.rows.joiners),
        },
        "packing": {
            "packs": model.packing.packs,
            "reason": model.packing.reason,
            "enabled": model.packs,
        },
        "memory": model.memory._asdict(),
        "metadata": model.metadata.to_json(),
        "task": abilities["task"],
        "task_problem": abilities["task_problem"],
        "columns": abilities["columns"],
    }
    if defaults := [spec for spec in model.settable_inputs if spec not in model.inputs]:
        metadata["defaults"] = [_tensor(spec) for spec in defaults]
    return metadata


def configuration_of(model: ServedModel) -> ModelConfiguration:
    def described(spec: ValueSpec) -> TensorConfig:
        tensor = _tensor(spec)
        return {
            "name": spec.name,
            "data_type": "TYPE_" + re.sub("^BYTES$", "STRING", tensor["datatype"]),
            "dims": tensor["shape"][1:] if model.max_batch_size else tensor["shape"],
        }

    configuration: ModelConfiguration = {
        "name": model.name,
        "platform": _platform(model),
        "backend": "tenserve",
        "max_batch_size": model.max_batch_size,
        "input": [{**described(s), "optional": s.kind == "optional"} for s in model.inputs],
        "output": [described(spec) for spec in _shown_outputs(model)],
    }
    if model.pipeline:
        configuration["ensemble_scheduling"] = {"step": list(map(_step, model.pipeline.steps))}
    elif model.sequences is not None:
        configuration["sequence_batching"] = {
            "max_sequence_idle_microseconds": round(model.config.sequence_timeout * 1e6),
            "state": [
                {"input_name": name, "output_name": state.output}
                for name, state in model.config.state.items()
            ],
        }
    elif model.rows.joiners:
        delay = round(model.config.batch_delay_ms * 1000)
        configuration["dynamic_batching"] = {"max_queue_delay_microseconds": delay}
    return configuration


def statistics_of_all(service: Service, name: str | None, version: str | None) -> Statistics:
    """The statistics of one version, of one model's versions, or of all that are ready."""
    catalog = service.catalog
    entries = list(catalog.entries()) if name is None else [catalog.find(name, version)]
    if name is not None and version is None:
        entries = list(catalog.entries(entries[0][0]))
    return {"model_stats": [_statistics(*each) for each in entries if each[2].can_answer]}


def _statistics(name: str, version: int, entry: Entry) -> ModelStatistics:
    statistics, model = entry.statistics, entry.model
    served = statistics.successes.count
    tallies = {
        "success": statistics.successes,
        "fail": statistics.failures,
        "queue": statistics.queueing,
        "compute_input": Tally(served, statistics.decoding),
        "compute_infer": Tally(served, statistics.computing),
        "compute_output": Tally(served, statistics.encoding),
        "cache_hit": Tally(),
        "cache_miss": Tally(),
    }
    return {
        "name": name,
        "version": str(version),
        "last_inference": int(statistics.last_inference * 1000),
        "inference_count": statistics.rows,
        "execution_count": statistics.batch_sizes.count,
        "inference_stats": {stage: _duration(tally) for stage, tally in tallies.items()},
        "batch_stats": [
            {
                "batch_size": rows,
                "compute_input": _duration(Tally(runs.count)),
                "compute_infer": _duration(runs),
                "compute_output": _duration(Tally(runs.count)),
            }
            for rows, runs in sorted(statistics.runs_by_size.items())
        ],
        "queue_depth": model.waiting if model else 0,
        "revision": model.revision if model else "",
    }


def _step(step: PipelineStep) -> dict[str, Any]:
    return {
        "model_name": step.model,
        "model_version": step.version or -1,
        "input_map": step.inputs,
        "output_map": step.outputs,
    }


def _shown_outputs(model: ServedModel) -> list[ValueSpec]:
    return [spec for name, spec in model.outputs.items() if name in model.stateless_outputs]


def _tensor(spec: ValueSpec) -> TensorMetadata:
    tensor = as_tensor_spec(spec)
    shape = (None,) if tensor.shape is None else tensor.shape
    return {
        "name": spec.name,
        "datatype": "INVALID" if tensor.dtype is None else datatype_of(tensor.dtype),
        "shape": [size if isinstance(size, int) else -1 for size in shape],
        "type": str(spec),
        "dims": None if tensor.shape is None else list(tensor.shape),
    }


def _platform(model: ServedModel) -> str:
    if model.pipeline:
        return "ensemble"
    return {"onnx": "onnx_onnxv1"}.get(form := model.metadata.format, form)


def _duration(tally: Tally) -> Duration:
    return {"count": tally.count, "ns": int(tally.total * 1e9)}
