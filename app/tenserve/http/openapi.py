"""The OpenAPI document, made from the table of routes."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, get_type_hints

import msgspec

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import Reply
from tenserve.http.router import Route
from tenserve.protocol.descriptions import server_metadata
from tenserve.serving.access import Permission
from tenserve.serving.model import ServedModel
from tenserve.settings import Settings
from tenserve_engine import EngineError

Json = dict[str, Any]

_ERRORS = {
    "4XX": "The request is at fault: 400 invalid, 401 or 403 access, 404 unknown, 408 sent too "
    "slowly, 413 too large, 415 unknown encoding.",
    "500": "A fault of the server, which its log has under the request's id.",
    "503": "Overloaded, loading or shutting down. Retry-After says when to try again.",
    "504": "A time limit ran out.",
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def document(routes: Sequence[Route], models: Sequence[ServedModel], settings: Settings) -> Json:
    """The document. Anyone may read it, so it has the models' examples only if no key is set."""
    listed = [r for r in routes if r.tag and (r.serves is None or any(map(r.serves, models)))]
    types = list(dict.fromkeys(kind for route in listed for kind in _types_of(route) if kind))
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in listed:
        model, example = _example(route, () if settings.api_key else models)
        for template in route.templates:
            operation = _operation(route, schemas, example)
            operation["operationId"] = "_".join(re.findall(r"\w+", template))
            operation["parameters"] = _path_parameters(template, model) + _query_parameters(route)
            paths.setdefault(template, {})[route.method.lower()] = operation
    keys: list[Json] = [{name: []} for name in _SECURITY_SCHEMES]
    return {
        "openapi": "3.1.0",
        "info": {"title": "tenserve", "version": server_metadata()["version"]},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
        "security": keys if settings.api_key else [{}, *keys],
    }


def _types_of(route: Route) -> tuple[Any, Any, Any]:
    """The types of a route's JSON body, reply and error; None for one that it lacks."""
    reply = route.reply or get_type_hints(route.handler)["return"]
    return (
        route.body,
        None if reply in (Reply, NoneType) else reply,
        get_type_hints(route.error)["return"],
    )


def _operation(route: Route, schemas: dict[Any, Json], example: Any) -> Json:
    body, reply, error = (schemas.get(kind) for kind in _types_of(route))
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    failures = {
        status: {"description": text, "content": _content(error)}
        for status, text in _ERRORS.items()
    }
    answer = {"description": "The answer.", "content": _content(reply, route.reply_media)}
    operation: Json = {
        "tags": [route.tag],
        "summary": summary,
        "responses": {"200": answer} | failures,
    }
    if description:
        operation["description"] = description
    if body:
        is_required = route.example is not None
        content = _content(body, route.request_media, example if is_required else {})
        operation["requestBody"] = {"required": is_required, "content": content}
    if route.permission is Permission.OPEN:
        operation["security"] = []
    return operation


def _content(schema: Json | None, other_media: Sequence[str] = (), example: Any = None) -> Json:
    content: Json = {"application/json": {"schema": schema}} if schema else {}
    if example is not None:
        content["application/json"]["example"] = example
    return content | {media: {"schema": {"type": "string"}} for media in other_media}


def _path_parameters(template: str, model: ServedModel | None) -> list[Json]:
    examples = {"name": model.name, "version": model.version, "id": 0} if model else {}
    return [
        {"name": name, "in": "path", "required": True}
        | {"schema": {"type": "integer"} if name == "id" else {"type": "string", "minLength": 1}}
        | ({"example": examples[name]} if name in examples else {})
        for name in re.findall(r"{(\w+)}", template)
    ]


def _query_parameters(route: Route) -> list[Json]:
    if route.query is None:
        return []
    _, components = msgspec.json.schema_components([route.query])
    return [
        {
            "name": name,
            "in": "query",
            "description": schema.pop("description", ""),
            "schema": schema,
        }
        for name, schema in components[route.query.__name__]["properties"].items()
    ]


def _example(route: Route, models: Sequence[ServedModel]) -> tuple[ServedModel | None, Any]:
    """The first model that a route suits, and a body for it if the route takes one."""
    for model in filter(route.serves, models):
        if route.example is None:
            return model, None
        # It may also have been unloaded since the models were listed.
        with suppress(EngineError, InvalidRequest):
            if (body := route.example(model)) is not None:
                return model, body
    return None, None
