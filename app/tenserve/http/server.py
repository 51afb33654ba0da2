"""Runs the application on uvicorn: live at once, ready after loading, drained at the end."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from types import FrameType

import uvicorn

from tenserve.errors import SetupError
from tenserve.http.access import is_loopback
from tenserve.http.app import Application
from tenserve.http.connection import Connection
from tenserve.settings import Settings

_log = logging.getLogger(__name__)

# Longer than load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_LAST_WRITES_SECONDS = 2


class _Server(uvicorn.Server):
    def __init__(self, application: Application) -> None:
        settings = application.settings
        config = uvicorn.Config(
            application,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
        )
        if (settings.ssl_keyfile or settings.ssl_ca_certs) and not settings.ssl_certfile:
            raise SetupError("TLS needs --ssl-certfile")
        try:
            config.load()
        except ssl.SSLError as error:
            raise SetupError(f"cannot use the TLS certificate and key: {error}") from None
        super().__init__(config)
        self._application = application
        self._loading: asyncio.Task[None] | None = None
        self.failure: BaseException | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loading = asyncio.create_task(self._load())
        await super().startup(sockets)

    async def _load(self) -> None:
        try:
            await self._application.start()
        except Exception as error:
            self.failure, self.should_exit = error, True
        else:
            _log.info("ready")

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            now, limit = time.monotonic(), self._application.settings.read_timeout
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.drop_if_stalled(now, limit)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not end the process by the signal, so the status is 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._application.stopping = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while draining, so that callers get a 503 and not a reset."""
        application = self._application
        if not self.failure:
            _log.info("stopping, with %d requests in flight", application.requests_in_flight)
            end = time.monotonic() + application.settings.shutdown_delay
            while time.monotonic() < end and not self.force_exit:
                await asyncio.sleep(0.05)
        if self._loading:
            self._loading.cancel()
        await application.stop(hurry=lambda: self.force_exit)
        await super().shutdown(sockets)


def run_server(application: Application) -> None:
    """Serve until SIGTERM or SIGINT. Raises `SetupError` if the server cannot start."""
    settings = application.settings
    server = _Server(application)
    with _listen(settings) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.ssl_certfile else "http"
        url = f"{scheme}://{host}:{listener.getsockname()[1]}"
        _log.info("listening on %s", url, extra={"url": url})
        if not is_loopback(settings.host) and not settings.api_key:
            _log.warning("anyone who can reach this port can run the models; consider --api-key")
        server.run([listener])
    if server.failure:
        raise server.failure


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server(
            (settings.host, settings.port), family=family, dualstack_ipv6=settings.host == "::"
        )
    except (OSError, ValueError) as error:
        cause = str(error).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {settings.host}, port {settings.port}: {cause}"
        ) from None
