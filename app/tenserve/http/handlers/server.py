"""The server itself: its health, its repository and its console."""

import asyncio
from pathlib import Path
from typing import Any, TypedDict

from tenserve.errors import NotFound
from tenserve.http.exchange import Exchange, Reply
from tenserve.protocol import descriptions
from tenserve.protocol.parameters import control_version
from tenserve.serving.service import Service
from tenserve.wire.messages import ControlRequest, IndexRequest

_CONSOLE = Path(__file__).parents[2] / "console"
_MEDIA_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_CONSOLE_HEADERS = (
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
)


class Liveness(TypedDict):
    live: bool


class Readiness(TypedDict):
    ready: bool
    live: bool


class ModelReadiness(TypedDict):
    name: str
    ready: bool


async def live(*_: object) -> Liveness:
    """Whether the server runs."""
    return {"live": True}


async def ready(service: Service, _: Exchange) -> Readiness:
    """Whether to send it work."""
    service.check_ready()
    return {"ready": True, "live": True}


async def model_ready(service: Service, exchange: Exchange) -> ModelReadiness:
    """Whether a model is ready."""
    name, version = exchange.model_address
    service.check_model_ready(name, version)
    return {"name": name, "ready": True}


async def metadata(*_: object) -> descriptions.ServerMetadata:
    """The server's name, version and extensions."""
    return descriptions.server_metadata()


async def index(service: Service, exchange: Exchange) -> list[descriptions.IndexEntry]:
    """Every model that has been found, with its state and the reason for any failure."""
    asked = await exchange.read_message(IndexRequest, optional=True)
    return await descriptions.index_of(service, only_ready=asked.ready)


async def load(service: Service, exchange: Exchange) -> dict[str, Any]:
    """Load or reload a model, and answer when it is ready. A failure leaves the old one serving."""
    await service.load(exchange.path_parameters["name"], await _version(exchange), exchange)
    return {}


async def unload(service: Service, exchange: Exchange) -> dict[str, Any]:
    """Stop serving a model. Requests in flight are still answered."""
    await service.unload(exchange.path_parameters["name"], await _version(exchange), exchange)
    return {}


async def console(_: Service, exchange: Exchange) -> Reply:
    return await asyncio.to_thread(
        _console_file, exchange.path_parameters.get("file", "index.html")
    )


async def docs(*_: object) -> Reply:
    return await asyncio.to_thread(_console_file, "docs.html")


async def _version(exchange: Exchange) -> str | None:
    asked = await exchange.read_message(ControlRequest, optional=True)
    return control_version(asked.parameters or {})


def _console_file(name: str) -> Reply:
    for file in _CONSOLE.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            media = (b"content-type", _MEDIA_TYPES[file.suffix])
            return Reply(file.read_bytes(), (media, *_CONSOLE_HEADERS))
    raise NotFound(f"the console has no file {name!r:.200}")
