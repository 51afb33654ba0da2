"""The ASGI application: it finds a request's route, checks its access, and replies to any error."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from tenserve.errors import (
    BadKey,
    NotFound,
    ServiceError,
    Unavailable,
    WrongMethod,
    unsupported_extension,
)
from tenserve.http.exchange import JSON, Exchange, Message, Receive, Reply, Send
from tenserve.http.origin import allowed_origins, check_origin
from tenserve.http.router import Match, Router, plain_error
from tenserve.http.routes import ROUTES
from tenserve.serving.access import Permission
from tenserve.serving.service import Service
from tenserve.settings import Settings
from tenserve.wire.messages import HEADER_LENGTH
from tenserve.wire.status import status_of
from tenserve.wire.writing import write_json

Asgi = Callable[[Message, Receive, Send], Awaitable[None]]

_log = logging.getLogger(__name__)

_UNSUPPORTED_EXTENSIONS = {
    "systemsharedmemory": "system_shared_memory",
    "cudasharedmemory": "cuda_shared_memory",
    "trace": "trace",
    "logging": "logging",
}


def create_app(settings: Settings | None = None) -> "Application":
    """The service as an ASGI application. Its lifespan loads the models, and drains at the end.

    Raises `ServiceError` if a path is missing or holds no model.
    """
    return Application(Service(settings or Settings()))


class Application:
    """A service as an ASGI application."""

    def __init__(self, service: Service) -> None:
        self.service, self.settings = service, service.settings
        self.start, self.stop = service.start, service.stop
        self._router = Router(ROUTES)
        self._entrance: Asgi = self._serve
        if self.settings.cors_origins:
            self._entrance = _with_cors(self._serve, self.settings)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._entrance(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.start()
        except ServiceError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.stop()
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        service = self.service
        exchange = Exchange(service, scope, receive, send)
        path = scope["path"]
        if (root := scope.get("root_path")) and path.startswith(f"{root}/"):
            path = path[len(root) :]
        match = self._router.match(scope["method"], path)
        try:
            if not service.started:
                # Under a host that has no lifespan, the first request loads the models.
                await asyncio.shield(service.start())
            route, exchange.template, exchange.path_parameters = self._admit(exchange, match, path)
            reply = await route.handler(service, exchange)
            if reply is not None:
                await exchange.reply(reply if isinstance(reply, Reply) else Reply.json(reply))
        except Exception as cause:
            error = service.refusal(cause, exchange.id.decode())
            if not exchange.status:
                await exchange.reply(_error_reply(error, match))
        finally:
            exchange.close()
        if self.settings.access_log:
            _log_access(exchange)

    def _admit(self, exchange: Exchange, match: Match | None, path: str) -> Match:
        if b"origin" in exchange.headers:
            check_origin(exchange.headers, self.settings)
        self.service.access.require(exchange, match.route.permission if match else Permission.API)
        if match is None:
            for part in path.split("/"):
                if part in _UNSUPPORTED_EXTENSIONS:
                    raise unsupported_extension(_UNSUPPORTED_EXTENSIONS[part])
            raise NotFound(f"there is no route {path!r:.200}; /docs lists the routes")
        allowed, method = match.route.method, exchange.scope["method"]
        if method != allowed and (allowed, method) != ("GET", "HEAD"):
            raise WrongMethod(f"this route takes {allowed}, not {method}", allowed)
        return match


def _error_reply(error: ServiceError, match: Match | None) -> Reply:
    headers = [JSON]
    if isinstance(error, Unavailable):
        headers.append((b"retry-after", b"1"))
    elif isinstance(error, BadKey):
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    document = match.route.error(error) if match else plain_error(error)
    return Reply(write_json(document), headers, status_of(error).http)


def _with_cors(inner: Asgi, settings: Settings) -> Asgi:
    from starlette.middleware.cors import CORSMiddleware

    return CORSMiddleware(
        inner,
        allow_origins=allowed_origins(settings),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[HEADER_LENGTH, "retry-after", "x-model-version", "x-request-id"],
    )


def _log_access(exchange: Exchange) -> None:
    fields = {
        "method": exchange.scope["method"],
        "path": exchange.scope["path"][:300],
        "status": exchange.status,
        "ms": round((time.monotonic() - exchange.arrived) * 1000, 2),
    }
    extra = fields | {"request_id": exchange.id.decode()}
    _log.info("%(method)s %(path)s %(status)d %(ms)g ms", fields, extra=extra)
