"""The ASGI application: one gate through which every request passes.

The gate gives a request its id, checks its access and turns any error into a reply. It answers
health and inference itself, since FastAPI's routing and middleware cost more than a small model
does, and hands all other routes to FastAPI, which is not imported until one of them is called.
"""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from importlib import import_module

from tenserve.errors import BadKey, NotFound, ServiceError, Unavailable, WrongMethod
from tenserve.http.access import Access
from tenserve.http.exchange import JSON, Exchange, Intake, Message, Receive, Reply, Send
from tenserve.http.inference import FORMS, Inference
from tenserve.serving.repository.repository import Repository
from tenserve.serving.scheduling.dispatcher import Scheduler
from tenserve.settings import Settings
from tenserve.wire.messages import HEADER_LENGTH
from tenserve.wire.status import status_of
from tenserve.wire.writing import write_json
from tenserve_engine import available_threads

Asgi = Callable[[Message, Receive, Send], Awaitable[None]]

EXCHANGE_KEY = "tenserve.exchange"

_log = logging.getLogger(__name__)

_OWN_ROUTES = re.compile(
    r"/v2/(?:models/([^/]+)(?:/versions/([^/]+))?/(infer|predict|ready)|health/(live|ready))"
)
_DRAIN_POLL_SECONDS = 0.02


def create_app(settings: Settings | None = None) -> "Application":
    """The service as an ASGI application. Its lifespan loads the models, and drains at the end.

    Raises `ServiceError` if a path is missing, or if two models would share a name.
    """
    return Application(settings or Settings())


class Application:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.repository = Repository(settings)
        self.intake = Intake(settings)
        self.errors = Counter[str]()
        """Error replies of all routes, by reason."""
        self.stopping = False
        """Readiness is off."""
        self.requests_in_flight = 0

        self._access = Access(settings)
        self._scheduler = Scheduler(settings.threads or available_threads())
        self._inference = Inference(settings, self._access, self._scheduler)
        self._started = self._draining = False
        self._watcher: asyncio.Task[None] | None = None
        self._other_routes: Asgi | None = None
        self._entrance = _with_cors(self._gate, settings) if settings.cors_origins else self._gate

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._entrance(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)

    @property
    def busy(self) -> bool:
        """Whether a thread is still loading or running a model."""
        return self.repository.busy or self._scheduler.busy

    async def start(self) -> None:
        """Load the models. Under a host that has no lifespan, the first request does this."""
        if self._started:
            return
        self._started = True
        await self.repository.load_all()
        if self.settings.watch:
            self._watcher = asyncio.create_task(self.repository.watch())

    async def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Admit no more, and give what was admitted the grace period, or until `hurry()`."""
        self.stopping = self._draining = True
        if self._watcher:
            self._watcher.cancel()
        end = time.monotonic() + self.settings.grace_period
        while self.requests_in_flight and time.monotonic() < end and not hurry():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._scheduler.close()
        self.repository.close()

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

    async def _gate(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.intake, scope, receive, send)
        path = scope["path"]
        if (root := scope.get("root_path")) and path.startswith(f"{root}/"):
            path = path[len(root) :]
        try:
            if not self._started:
                await asyncio.shield(self.start())
            self._access.check(exchange, path)
            if route := _OWN_ROUTES.fullmatch(path):
                await self._answer(exchange, *route.groups())
            else:
                await self._delegate(exchange, path)
        except Exception as error:
            reply = self._refusal(exchange, error)
            if not exchange.status:
                await exchange.reply(reply)
        finally:
            exchange.release()
        if self.settings.access_log:
            _log_access(exchange)

    async def _answer(
        self, exchange: Exchange, name: str, version: str | None, action: str, probe: str | None
    ) -> None:
        form = FORMS.get(action)
        allowed = "POST" if form else "GET"
        if (method := exchange.scope["method"]) != allowed and (form or method != "HEAD"):
            raise WrongMethod(f"this route takes {allowed}, not {method}", allowed)
        if probe == "live":
            return await exchange.reply(Reply(b'{"live":true}'))
        if self._draining if form else self.stopping:
            raise Unavailable("the server is shutting down")
        if probe:
            if not self.repository.ready:
                raise Unavailable("the models are still loading")
            return await exchange.reply(Reply(b'{"ready":true,"live":true}'))
        if form is None:
            try:
                self.repository.get(name, version)
            except NotFound:
                # This route is open, and the reason may name files.
                raise NotFound(f"model {name!r:.200} is not served") from None
            return await exchange.reply(Reply(write_json({"name": name, "ready": True})))
        model = self.repository.get(name, version)
        self.requests_in_flight += 1
        try:
            await exchange.reply(await self._inference.answer(exchange, model, form))
        finally:
            self.requests_in_flight -= 1

    async def _delegate(self, exchange: Exchange, path: str) -> None:
        if self._other_routes is None:
            routes = await asyncio.to_thread(import_module, "tenserve.http.routes")
            self._other_routes = await asyncio.to_thread(routes.build_routes, self)
        # FastAPI must route the very path that access was checked for.
        root = exchange.scope.get("root_path", "")
        scope = {**exchange.scope, "path": root + path, EXCHANGE_KEY: exchange}
        await self._other_routes(scope, exchange.receive, exchange.send)

    def _refusal(self, exchange: Exchange, cause: Exception) -> Reply:
        if isinstance(cause, ServiceError):
            error = cause
        else:
            error = ServiceError("internal error; the server's log has it under this request's id")
        status = status_of(error)
        if status == 500:
            trace = None if error is cause else cause
            _log.error("%s", cause, exc_info=trace, extra={"request_id": exchange.id.decode()})
        # Its frames hold the request's tensors, which should not wait for the cycle collector.
        cause.__traceback__ = None
        self.errors[error.reason] += 1
        headers = [JSON]
        if isinstance(error, Unavailable):
            headers.append((b"retry-after", b"1"))
        elif isinstance(error, BadKey):
            headers.append((b"www-authenticate", b"Bearer"))
        elif isinstance(error, WrongMethod):
            headers.append((b"allow", error.allowed.encode()))
        elif status == 408:
            headers.append((b"connection", b"close"))
        message = str(error).encode(errors="backslashreplace").decode()
        return Reply(write_json({"error": message}), headers, status)


def _with_cors(inner: Asgi, settings: Settings) -> Asgi:
    from starlette.middleware.cors import CORSMiddleware

    return CORSMiddleware(
        inner,
        allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_origins],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[HEADER_LENGTH, "retry-after", "x-request-id"],
    )


def _log_access(exchange: Exchange) -> None:
    fields = {
        "method": exchange.scope["method"],
        "path": exchange.scope["path"][:300],
        "status": exchange.status,
        "ms": round((time.monotonic() - exchange.started) * 1000, 2),
    }
    extra = fields | {"request_id": exchange.id.decode()}
    _log.info("%(method)s %(path)s %(status)d %(ms)g ms", fields, extra=extra)
