"""Requests that a model will accept, for the console and the OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from tenserve.errors import InvalidRequest
from tenserve.serving.budget import size_of
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.discovery import DEMO
from tenserve.serving.reshapes import reshape_values
from tenserve.wire.documents import read_json
from tenserve.wire.messages import PredictRequest
from tenserve.wire.values import read_inputs

_MAX_BYTES = 16 * 2**20


def example_inputs(
    model: ServedModel, dims: Mapping[str, int], max_bytes: int = _MAX_BYTES
) -> dict[str, Any]:
    if model.file.path.parent == DEMO and not dims:
        request = read_json((DEMO / "request.json").read_bytes(), PredictRequest)
        return read_inputs(model.inputs, request.inputs or {})
    _check_size(model, dims, max_bytes)
    inputs = model.engine.example_inputs(dims)
    if size_of(inputs.values()) > max_bytes:
        raise _too_large(max_bytes)
    reshape_values(inputs, model.config.reshapes, inward=False)
    return inputs


def _check_size(model: ServedModel, dims: Mapping[str, int], max_bytes: int) -> None:
    """Refuse an example that the known sizes make too large, before anything is allocated."""
    for spec in model.inputs:
        size_in_bytes = getattr(spec.dtype, "itemsize", 8)
        for axis, size in enumerate((spec.element or spec).shape or ()):
            asked = dims.get(str(size)) or dims.get(f"{spec.name}:{axis}", 1)
            size_in_bytes *= max(size if isinstance(size, int) else asked, 1)
        if size_in_bytes > max_bytes:
            raise _too_large(max_bytes)


def _too_large(max_bytes: int) -> InvalidRequest:
    return InvalidRequest(f"an example of these sizes would pass {max_bytes / 2**20:g} MiB")
