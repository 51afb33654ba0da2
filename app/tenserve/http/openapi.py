"""The OpenAPI document: FastAPI's own, plus the routes that the gate answers itself."""

import re
from contextlib import suppress
from copy import deepcopy
from typing import Any

import msgspec
import numpy as np
import orjson
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from tenserve.errors import InvalidRequest
from tenserve.http.access import OPEN_PATHS
from tenserve.http.app import Application
from tenserve.protocol.examples import example_inputs
from tenserve.serving.scheduling.joining import size_of
from tenserve.wire.datatypes import datatype_of
from tenserve.wire.messages import (
    HEADER_LENGTH,
    ControlRequest,
    IndexRequest,
    InferRequest,
    InferResponse,
    PredictRequest,
)
from tenserve.wire.writing import write_json
from tenserve_engine import EngineError

Json = dict[str, Any]

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_OPTIONAL_BODIES = {"index": IndexRequest, "load": ControlRequest, "unload": ControlRequest}
_MAX_EXAMPLE_BYTES = 2**14
_ERRORS = {
    "4XX": "The request is at fault: 400 invalid, 401 or 403 access, 404 unknown, 408 sent too "
    "slowly, 413 too large, 415 unknown encoding.",
    "503": "Overloaded, loading or shutting down. Retry-After says when to try again.",
}
_INFERENCE_ERRORS = {"500": "The model failed.", "504": "A time limit ran out."}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class Error(msgspec.Struct):
    error: str


class Liveness(msgspec.Struct):
    live: bool


class Readiness(msgspec.Struct):
    ready: bool


class PredictResponse(msgspec.Struct):
    outputs: dict[str, Any]
    id: str | msgspec.UnsetType = msgspec.UNSET
    profile: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    first_nan: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET


_MESSAGES = (
    *(InferRequest, InferResponse, PredictRequest, PredictResponse),
    *(IndexRequest, ControlRequest, Error, Liveness, Readiness),
)


def document(routes: FastAPI, service: Application) -> Json:
    result = get_openapi(title=routes.title, version=routes.version, routes=routes.routes)
    examples = _examples(service)
    paths = result["paths"] = {**_gate_routes(examples), **result["paths"]}
    for path, operations in paths.items():
        for operation in operations.values():
            _complete(path, operation, examples)
    _, schemas = msgspec.json.schema_components(
        _MESSAGES, ref_template="#/components/schemas/{name}"
    )
    components = result["components"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["schemas"] |= schemas
    components["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    keys: list[Json] = [{name: []} for name in components["securitySchemes"]]
    result["security"] = keys if service.settings.api_key else [{}, *keys]
    return result


def _gate_routes(examples: Json) -> Json:
    paths = {
        "/v2/health/live": {"get": _operation("health", "Whether the server runs", Liveness)},
        "/v2/health/ready": {"get": _operation("health", "Whether to send it work", Readiness)},
    }
    infer = _operation("inference", "Run a model, by the Open Inference Protocol", InferResponse)
    infer["requestBody"] = {"required": True, **_json(InferRequest, examples.get("infer"))}
    infer["requestBody"]["content"] |= _BINARY
    infer["responses"]["200"]["content"] |= _BINARY
    infer["description"] = f"With binary tensors, `{HEADER_LENGTH}` gives the length of the JSON."
    predict = _operation("inference", "Run a model on plain JSON", PredictResponse)
    predict["requestBody"] = {"required": True, **_json(PredictRequest, examples.get("predict"))}
    ready = _operation("health", "Whether a model is ready", Readiness)
    for model in _MODEL_PATHS:
        paths[f"{model}/predict"] = {"post": deepcopy(predict)}
        paths[f"{model}/infer"] = {"post": deepcopy(infer)}
        paths[f"{model}/ready"] = {"get": deepcopy(ready)}
    return paths


def _complete(path: str, operation: Json, examples: Json) -> None:
    """Add what the gate does for every route, and what FastAPI cannot see."""
    action = path.rpartition("/")[2]
    parameters = [p for p in operation.get("parameters", ()) if p["in"] != "path"]
    for name in re.findall(r"{(\w+)}", path):
        schema = {"type": "integer"} if name == "id" else {"type": "string", "minLength": 1}
        example = {"example": examples[name]} if name in examples else {}
        parameters.append(
            {"name": name, "in": "path", "required": True, "schema": schema} | example
        )
    if action == "nodes":
        described = {"description": "Part of a node's name.", "schema": {"type": "string"}}
        parameters.append({"name": "name", "in": "query"} | described)
    operation["parameters"] = parameters
    operation["operationId"] = "_".join(re.findall(r"\w+", path))
    if action in _OPTIONAL_BODIES:
        operation["requestBody"] = _json(_OPTIONAL_BODIES[action], {})
    if OPEN_PATHS.fullmatch(path):
        operation["security"] = []
    responses = operation["responses"]
    responses.pop("422", None)
    errors = _ERRORS | (_INFERENCE_ERRORS if "inference" in operation["tags"] else {})
    responses |= {status: {"description": text, **_json(Error)} for status, text in errors.items()}


def _examples(service: Application) -> Json:
    """Taken from a served model, unless a key guards it: the document itself is open."""
    for model in [] if service.settings.api_key else service.repository.models():
        with suppress(EngineError, InvalidRequest):
            inputs = example_inputs(model, {})
            are_tensors = all(isinstance(value, np.ndarray) for value in inputs.values())
            if are_tensors and size_of(inputs.values()) <= _MAX_EXAMPLE_BYTES:
                tensors = [
                    {
                        "name": name,
                        "datatype": datatype_of(x.dtype),
                        "shape": x.shape,
                        "data": x.ravel(),
                    }
                    for name, x in inputs.items()
                ]
                bodies = {"predict": {"inputs": inputs}, "infer": {"inputs": tensors}}
                path = {"name": model.name, "version": model.version, "id": 0}
                return path | dict(orjson.loads(write_json(bodies)))
    return {}


def _operation(tag: str, summary: str, response: type) -> Json:
    answer = {"description": "Successful Response", **_json(response)}
    return {"tags": [tag], "summary": summary, "responses": {"200": answer}}


def _json(message: type, example: Any = None) -> Json:
    media = {"schema": {"$ref": f"#/components/schemas/{message.__name__}"}}
    return {
        "content": {"application/json": media | ({} if example is None else {"example": example})}
    }
