"""Requests that a model will accept, for the console and the OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from tenserve.errors import InvalidRequest
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.discovery import DEMO
from tenserve.serving.scheduling.joining import size_of
from tenserve.wire.documents import read_json
from tenserve.wire.messages import PredictRequest
from tenserve.wire.values import read_inputs

_MAX_BYTES = 16 * 2**20


def example_inputs(model: ServedModel, dims: Mapping[str, int]) -> dict[str, Any]:
    if model.file.path.parent == DEMO and not dims:
        request = read_json((DEMO / "request.json").read_bytes(), PredictRequest)
        return read_inputs(model.inputs, request.inputs)
    _check_size(model, dims)
    inputs = model.engine.example_inputs(dims)
    if size_of(inputs.values()) > _MAX_BYTES:
        raise _too_large()
    return inputs


def _check_size(model: ServedModel, dims: Mapping[str, int]) -> None:
    """Refuse from the sizes that are known, before anything is allocated."""
    for spec in model.inputs:
        size_in_bytes = getattr(spec.dtype, "itemsize", 8)
        for axis, size in enumerate((spec.element or spec).shape or ()):
            asked = dims.get(str(size)) or dims.get(f"{spec.name}:{axis}", 1)
            size_in_bytes *= max(size if isinstance(size, int) else asked, 1)
        if size_in_bytes > _MAX_BYTES:
            raise _too_large()


def _too_large() -> InvalidRequest:
    return InvalidRequest(f"an example of these sizes would pass {_MAX_BYTES >> 20} MiB")
