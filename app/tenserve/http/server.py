"""The HTTP listener: the application on uvicorn. Signals and draining are the host's."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from tenserve.errors import SetupError
from tenserve.http.app import Application
from tenserve.http.connection import Connection
from tenserve.serving.service import Service
from tenserve.settings import Settings

_log = logging.getLogger(__name__)

_LAST_WRITES_SECONDS = 2
# Descriptors that connections leave free, for model files and for new connections.
_SPARE_FILES = 128


class HttpListener(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        """Binds the port. Raises `SetupError` if that fails, or if TLS cannot be set up."""
        self._settings = settings = service.settings
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

        class LimitedConnection(Connection):
            max_connections = max(files - _SPARE_FILES, files // 2)

        config = uvicorn.Config(
            Application(service),
            interface="asgi3",
            http=LimitedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive,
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
        self._socket = _listen(settings)
        self._serving: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._serving = asyncio.create_task(self.serve([self._socket]))
        settings = self._settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.ssl_certfile else "http"
        url = f"{scheme}://{host}:{self._socket.getsockname()[1]}"
        _log.info("listening on %s", url, extra={"url": url})

    async def close(self) -> None:
        self.should_exit = True
        if self._serving:
            await self._serving

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.drop_if_stalled(now, self._settings.read_timeout)
        return await super().on_tick(counter)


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
