"""The run that a model is given as it loads."""

import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.serving.budget import size_of
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.config import Sample
from tenserve.serving.reshapes import reshape_values
from tenserve.tasks.generation import TextGenerator
from tenserve.wire.binary import read_binary
from tenserve.wire.datatypes import TEXT, Array, dtype_of
from tenserve.wire.documents import read_json
from tenserve.wire.messages import PredictRequest
from tenserve.wire.values import read_inputs
from tenserve_engine import EngineError, RunCancelled, RunOptions

_MADE_UP_SECONDS = 10
_MADE_UP_BYTES = 64 * 2**20


def warm_up(model: ServedModel, threads: int | None) -> str | None:
    """Run the model on its warm-up requests, or on made-up inputs, and return what went wrong."""
    config = model.config
    is_made_up = config.warmup is True
    is_hurried = is_made_up and config.run_timeout > _MADE_UP_SECONDS
    timeout = _MADE_UP_SECONDS if is_hurried else config.run_timeout
    options = RunOptions(threads=threads, timeout=timeout, memory_limit=config.max_run_memory)
    try:
        for inputs in _requests(model):
            reshape_values(inputs, config.reshapes, inward=True)
            if model.sequences is not None:
                inputs = model.sequences.first_inputs(inputs)
            model.engine.run(inputs, options=options)
        if is_made_up and isinstance(task := model.abilities.task, TextGenerator):
            deque(task.generate(task.prompt([0], {"max_tokens": 1})), 0)
        elif (
            is_made_up
            and size_of((inputs := model.engine.example_inputs()).values()) <= _MADE_UP_BYTES
        ):
            model.engine.run(inputs, options=options)
    except (EngineError, InvalidRequest, OSError) as error:
        if is_hurried and isinstance(error, RunCancelled):
            return None
        if is_made_up:
            remedy = "if the model is sound, name a real request as `warmup` in its TOML file"
            return f"its warm-up on made-up inputs failed: {error}; {remedy}"
        return f"its warm-up request failed: {error}"
    return None


def _requests(model: ServedModel) -> Iterator[dict[str, Any]]:
    warmup = model.config.warmup
    if isinstance(warmup, Path):
        body = read_json(warmup.read_bytes(), PredictRequest)
        yield read_inputs(model.settable_inputs, body.inputs or {})
    elif isinstance(warmup, list):
        for samples in warmup:
            yield {name: _array(name, sample) for name, sample in samples.items()}


def _array(name: str, sample: Sample) -> Array:
    dtype, shape = dtype_of(sample.datatype), tuple(sample.shape)
    if dtype is None or math.prod(shape) * (sample.rows or 1) > _MADE_UP_BYTES:
        raise InvalidRequest(f"input {name!r} has no usable type and shape")
    if sample.data is not None:
        row = read_binary(name, memoryview(sample.data), dtype, shape)
    elif sample.is_random and dtype.kind == "f":
        row = np.random.default_rng(0).random(shape).astype(dtype)
    else:
        row = np.full(shape, "" if dtype == TEXT else 0, dtype)
    return row if sample.rows is None else np.stack([row] * sample.rows)
