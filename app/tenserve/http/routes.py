"""The routes that FastAPI serves: all but health and inference.

Access has been checked by the time that one is called, and its errors go back to the gate.
"""

import asyncio
from collections.abc import Callable
from importlib.metadata import version as distribution_version
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tenserve.errors import AccessDenied, InvalidRequest, NotFound, WrongMethod
from tenserve.http import metrics, openapi
from tenserve.http.app import EXCHANGE_KEY, Application
from tenserve.protocol import descriptions
from tenserve.protocol.examples import example_inputs
from tenserve.serving.model import ServedModel
from tenserve.wire.documents import read_json
from tenserve.wire.messages import ControlRequest, IndexRequest
from tenserve.wire.writing import write_json
from tenserve_engine import InputError

T = TypeVar("T")

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
]
_UNSUPPORTED = {
    "systemsharedmemory": "system_shared_memory",
    "cudasharedmemory": "cuda_shared_memory",
    "trace": "trace",
    "logging": "logging",
    "generate": "generate",
    "generate_stream": "generate",
}
_CONSOLE = Path(__file__).parent.parent / "console"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONSOLE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def _service(request: Request) -> Application:
    service: Application = request.app.state.service
    return service


Service = Annotated[Application, Depends(_service)]


async def _model(request: Request, service: Service) -> ServedModel:
    return service.repository.get(request.path_params["name"], request.path_params.get("version"))


Model = Annotated[ServedModel, Depends(_model)]

_server = APIRouter(tags=["server"])
_models = APIRouter(tags=["models"])
_repository = APIRouter(prefix="/v2/repository", tags=["repository"])


def build_routes(service: Application) -> FastAPI:
    routes = FastAPI(
        title="tenserve",
        version=distribution_version("tenserve"),
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys(
            (Exception, HTTPException, RequestValidationError, InputError), _raise_as_ours
        ),
    )
    routes.state.service = service
    routes.include_router(_server)
    routes.include_router(_repository)
    routes.include_router(_models, prefix="/v2/models/{name}")
    routes.include_router(_models, prefix="/v2/models/{name}/versions/{version}")
    routes.openapi = lambda: openapi.document(routes, service)  # type: ignore[method-assign]
    return routes


async def _raise_as_ours(request: Request, error: Exception) -> NoReturn:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        raise InvalidRequest(f"{' '.join(map(str, problem['loc']))}: {problem['msg']}")
    if isinstance(error, InputError):
        raise InvalidRequest(str(error))
    if not isinstance(error, HTTPException):
        raise error
    path = request.scope["path"]
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "")
        raise WrongMethod(f"this route takes {allowed}, not {request.method}", allowed)
    if extension := next(filter(None, map(_UNSUPPORTED.get, path.split("/"))), None):
        raise NotFound(f"the {extension} extension is not supported")
    raise NotFound(f"there is no route {path!r:.200}; /docs lists the routes")


@_server.get("/v2")
async def server_metadata(request: Request) -> descriptions.ServerMetadata:
    return {"name": "tenserve", "version": request.app.version, "extensions": _EXTENSIONS}


@_server.get("/v2/models")
async def model_names(service: Service) -> dict[Literal["models"], list[str]]:
    """The models that are ready."""
    return {"models": sorted({model.name for model in service.repository.models()})}


@_server.get("/v2/models/stats")
async def all_statistics(service: Service) -> descriptions.Statistics:
    return {"model_stats": [descriptions.statistics_of(m) for m in service.repository.models()]}


@_server.get("/metrics", response_class=metrics.MetricsResponse)
async def prometheus_metrics(service: Service) -> Response:
    families = metrics.collect(service)
    return metrics.MetricsResponse(await asyncio.to_thread(metrics.render, families))


@_server.get("/", include_in_schema=False)
def console() -> Response:
    return console_file("index.html")


@_server.get("/console/{name}", include_in_schema=False)
def console_file(name: str) -> Response:
    for file in _CONSOLE.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            return Response(file.read_bytes(), 200, _CONSOLE_HEADERS, _MEDIA_TYPES[file.suffix])
    raise NotFound(f"the console has no file {name!r:.200}")


@_models.get("")
async def model_metadata(model: Model, service: Service) -> descriptions.ModelMetadata:
    """The signature, the batching verdict, and what the file says of itself."""
    versions = [other.version for other in service.repository.models(model.name)]
    return descriptions.metadata_of(model, versions)


@_models.get("/config")
async def model_configuration(model: Model) -> descriptions.ModelConfiguration:
    """The model as Triton's clients expect to see it."""
    return descriptions.configuration_of(model)


@_models.get("/stats")
async def model_statistics(
    request: Request, model: Model, service: Service
) -> descriptions.Statistics:
    """Counts since the server started: of one version, or of all that are ready."""
    models = [model] if "version" in request.path_params else service.repository.models(model.name)
    return {"model_stats": [descriptions.statistics_of(each) for each in models]}


@_models.get("/nodes")
def nodes(
    model: Model,
    request: Request,
    kind: Literal["operator", "value", "constant", ""] = "",
    op: Annotated[str, Query(description="An operator type, such as MatMul.")] = "",
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    limit: Annotated[int, Query(ge=0, le=1000)] = 100,
) -> descriptions.NodePage:
    """A page of the file's operators, values and constants."""
    # FastAPI would take a parameter called `name` for the one in the path.
    found = model.engine.nodes.find(kind=kind, op=op, name=request.query_params.get("name"))
    page = [node.to_json() for node in found[offset : offset + limit]]
    return {"total": len(found), "offset": offset, "nodes": page}


@_models.get("/nodes/{id}")
def node(model: Model, id: int) -> dict[str, Any]:
    everything = model.engine.nodes
    if not 0 <= id < len(everything):
        raise NotFound(f"model {model.name!r} has nodes 0 to {len(everything) - 1}, not {id}")
    return everything[id].to_json()


@_models.get("/example")
def example(
    model: Model,
    dim: Annotated[list[str] | None, Query(description="NAME=SIZE, for an open dimension.")] = None,
) -> Response:
    """A body for /predict, with made-up inputs."""
    dims = {}
    for name, _, size in (text.rpartition("=") for text in dim or ()):
        if not (name and size.isdecimal() and len(size) < 10):
            raise InvalidRequest("each dim must have the form NAME=SIZE")
        dims[name] = int(size)
    body = write_json({"inputs": example_inputs(model, dims)}, large=True)
    return Response(body, media_type="application/json")


def _optional_body(message: type[T]) -> Callable[..., Any]:
    async def read(request: Request, service: Service) -> T:
        body = await request.scope[EXCHANGE_KEY].read_body()
        return read_json(body if body.strip() else b"{}", message, service.settings.max_json_depth)

    return read


async def _check_control(
    service: Service, body: Annotated[Any, Depends(_optional_body(ControlRequest))]
) -> None:
    if reason := service.settings.frozen_reason:
        raise AccessDenied(f"models cannot be loaded or unloaded here: {reason}")
    for key in body.parameters or ():
        if key == "config" or key.startswith("file:"):
            raise InvalidRequest(
                f"the parameter {key!r:.80} is not supported; put the files in the repository"
            )


@_repository.post("/index")
async def index(
    service: Service, body: Annotated[Any, Depends(_optional_body(IndexRequest))]
) -> list[descriptions.IndexEntry]:
    """Every model that has been found, with its state and the reason for any failure."""
    entries = []
    for name, number, version in await service.repository.index():
        entry = descriptions.IndexEntry(name=name, version=str(number), state=version.state)
        if version.reason:
            entry["reason"] = version.reason
        if version.model or not body.ready:
            entries.append(entry)
    return entries


@_repository.post("/models/{name}/load", dependencies=[Depends(_check_control)])
async def load(name: str, service: Service) -> dict[str, Any]:
    """Load or reload a model, and answer when it is ready. A failure leaves the old one serving."""
    await service.repository.load(name)
    return {}


@_repository.post("/models/{name}/unload", dependencies=[Depends(_check_control)])
async def unload(name: str, service: Service) -> dict[str, Any]:
    """Stop serving a model. Requests in flight are still answered."""
    await service.repository.unload(name)
    return {}
