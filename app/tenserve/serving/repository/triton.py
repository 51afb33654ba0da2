"""Triton's `config.pbtxt`, read into the settings that a TOML file would give."""

import logging
import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from tenserve.errors import SetupError
from tenserve.serving.repository.text_files import read_labels, read_text
from tenserve.wire.model_config import ENUMS, ModelConfigMessage

_log = logging.getLogger(__name__)

_OUR_BACKENDS = {"", "onnxruntime", "onnxruntime_onnx", "tenserve", "ensemble"}
_REMEMBERED_FILES = 1024
_CONTROLS = ("start", "ready", "end", "id")
_TOKEN = re.compile(
    r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|(?P<bracket>[{}<>])"""
    r"|(?P<field>\w+)(?=\s*(?P<next>[:{<\[]))"
)


def parse(path: Path) -> Any:
    """Raises `SetupError` if it is not valid. Fields that mean nothing here are named once."""
    try:
        return _parse_text(read_text(path))
    except (text_format.ParseError, OSError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from None


def model_files(config: Any, paths: list[Path]) -> list[Path]:
    """Those of its folder's files that are the model. OpenVINO runs ONNX files too."""
    if config.ensemble_scheduling.step or other_backend(config) not in (None, "openvino"):
        return []
    if name := config.default_model_filename:
        return [path for path in paths if name in (path.name, path.parent.name)]
    return [path for path in paths if path.stem == "model"]


def other_backend(config: Any) -> str | None:
    return min({config.backend, config.platform} - _OUR_BACKENDS, default=None)


def settings_of(config: Any, folder: Path) -> dict[str, Any]:
    """The settings that a file states. Raises `OSError` if a file that it names is unreadable."""
    batch = [-1] if config.max_batch_size else []
    tensors = [*config.input, *config.output]
    settings: dict[str, Any] = {
        "labels": {
            o.name: read_labels(folder / o.label_filename)
            for o in config.output
            if o.label_filename
        },
        "reshapes": {t.name: _reshape(t, batch) for t in tensors if t.HasField("reshape")},
        "declared": {t.name: _datatype(t.data_type) for t in tensors},
    }
    if config.max_batch_size:
        settings |= {"max_batch_size": config.max_batch_size, "has_batch_axis": True}
    elif config.HasField("max_batch_size") and not config.HasField("sequence_batching"):
        settings["batching"] = False
    if config.model_warmup:
        settings["warmup"] = [_sample(each, bool(batch), folder) for each in config.model_warmup]
    if steps := config.ensemble_scheduling.step:
        settings |= {"steps": list(map(_step, steps)), "outputs": [o.name for o in config.output]}
    if config.HasField("sequence_batching"):
        settings |= _sequences(config.sequence_batching, len(batch), folder)
    return settings | _versions(config.version_policy) | _queue(config)


@lru_cache(_REMEMBERED_FILES)
def _parse_text(text: str) -> Any:
    # The parser can skip an unknown list only after a colon, which the format leaves optional.
    text = _TOKEN.sub(lambda token: token[0] + ":" * (token["next"] == "["), text)
    config = text_format.Parse(text, ModelConfigMessage(), allow_unknown_field=True)
    for field in _ignored_fields(text):
        _warn_of(field)
    return config


def _versions(policy: Any) -> dict[str, Any]:
    if policy.HasField("latest"):
        return {"versions": {"latest": policy.latest.num_versions or 1}}
    return {"versions": list(policy.specific.versions)} if policy.HasField("specific") else {}


def _queue(config: Any) -> dict[str, Any]:
    batchers = (
        config.dynamic_batching,
        config.sequence_batching.direct,
        config.sequence_batching.oldest,
    )
    queue = config.dynamic_batching.default_queue_policy
    rejects = ENUMS["TimeoutAction"][queue.timeout_action] == "REJECT"
    settings = {
        "batch_delay_ms": max(batcher.max_queue_delay_microseconds for batcher in batchers) / 1000,
        "max_queue_size": queue.max_queue_size,
        "queue_timeout": queue.default_timeout_microseconds / 1e6 if rejects else 0,
    }
    return {name: value for name, value in settings.items() if value}


def _reshape(tensor: Any, batch: list[int]) -> tuple[list[int], list[int]]:
    outer, inner = [*batch, *tensor.dims], [*batch, *tensor.reshape.shape]
    if outer.count(-1) != inner.count(-1) or math.prod(outer) != math.prod(inner):
        raise ValueError(f"the dims of {tensor.name!r} and its reshape differ in size")
    return outer, inner


def _sequences(batching: Any, batch_axes: int, folder: Path) -> dict[str, Any]:
    states = {}
    for state in batching.state:
        states[state.input_name] = fields = {"output": state.output_name}
        for initial in state.initial_state[:1]:
            fields["shape"] = [1] * batch_axes + list(initial.dims)
            if initial.data_file:
                fields["data"] = (folder / "initial_state" / initial.data_file).read_bytes()
    controls = {
        each.name: {
            "kind": _CONTROLS[control.kind],
            "false_true": [
                *control.int32_false_true,
                *control.fp32_false_true,
                *control.bool_false_true,
            ]
            or (0, 1),
        }
        for each in batching.control_input
        for control in each.control
    }
    idle = batching.max_sequence_idle_microseconds / 1e6
    return {"state": states, "controls": controls} | ({"sequence_timeout": idle} if idle else {})


def _step(step: Any) -> dict[str, Any]:
    return {
        "model": step.model_name,
        "version": step.model_version if step.model_version > 0 else None,
        "inputs": dict(step.input_map),
        "outputs": dict(step.output_map),
    }


def _sample(warmup: Any, has_batch: bool, folder: Path) -> dict[str, Any]:
    return {
        name: {
            "datatype": _datatype(tensor.data_type),
            "shape": list(tensor.dims),
            "rows": max(warmup.batch_size, 1) if has_batch else None,
            "data": (folder / "warmup" / tensor.input_data_file).read_bytes()
            if tensor.input_data_file
            else None,
            "is_random": tensor.random_data,
        }
        for name, tensor in warmup.inputs.items()
    }


def _datatype(code: int) -> str:
    return ENUMS["DataType"][code].removeprefix("TYPE_").replace("STRING", "BYTES")


def _ignored_fields(text: str) -> Iterator[str]:
    """The outermost fields that the schema lacks. The parser skips them without a word."""
    messages: list[Any] = [ModelConfigMessage.DESCRIPTOR]
    fields: list[Any] = [None]
    for token in _TOKEN.finditer(text):
        if token["field"] and messages[-1]:
            fields[-1] = messages[-1].fields_by_name.get(token["field"])
            if fields[-1] is None:
                yield ".".join([*(field.name for field in fields[:-1]), token["field"]])
        elif token["bracket"] in ("{", "<"):
            messages.append(fields[-1] and fields[-1].message_type)
            fields.append(None)
        elif token["bracket"] and len(messages) > 1:
            del messages[-1], fields[-1]


@cache
def _warn_of(field: str) -> None:
    _log.warning("%s in config.pbtxt files is ignored", field)
