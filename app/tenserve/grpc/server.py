"""The gRPC listener, on the same event loop as HTTP. Signals and draining are the host's."""

import logging

import grpc
from grpc_reflection.v1alpha import reflection

from tenserve.errors import SetupError
from tenserve.grpc.methods import method_handlers
from tenserve.grpc.schema import HEALTH, INFERENCE
from tenserve.serving.service import Service
from tenserve.settings import Settings
from tenserve.wire.protobuf import POOL

_log = logging.getLogger(__name__)

_LAST_WRITES_SECONDS = 2
_LARGEST_OPTION = 2**31 - 1
# grpcio buffers each call's message before the byte budget can count it, so calls are bounded.
_MOST_CALLS = 4096
_MOST_CALLS_OF_A_CONNECTION = 1024


class GrpcListener:
    def __init__(self, service: Service) -> None:
        """Binds the port, on a running loop. Raises `SetupError` if that fails."""
        settings = service.settings
        self._server = grpc.aio.server(
            handlers=list(method_handlers(service)),
            options=[(f"grpc.{name}", value) for name, value in _options(settings).items()],
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        names = [INFERENCE.full_name, HEALTH.full_name]
        reflection.enable_server_reflection(names, self._server, POOL)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"{host}:{settings.grpc_port}"
        try:
            if credentials := _credentials(settings):
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            cause = "the port is taken" + (", or TLS cannot use the key" if credentials else "")
            raise SetupError(f"cannot listen for gRPC at {address}: {cause}") from None
        self._address = f"{host}:{port}"

    async def open(self) -> None:
        await self._server.start()
        _log.info("listening for gRPC at %s", self._address, extra={"address": self._address})

    async def close(self) -> None:
        await self._server.stop(_LAST_WRITES_SECONDS)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback if a call ends just as it is answered, which is nobody's fault."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)


def _options(settings: Settings) -> dict[str, int]:
    options = {
        # Otherwise a second server would bind the same port without a word.
        "so_reuseport": 0,
        "max_receive_message_length": settings.max_body_size,
        "max_concurrent_streams": _MOST_CALLS_OF_A_CONNECTION,
        "server_handshake_timeout_ms": settings.read_timeout * 1000,
        "max_connection_idle_ms": settings.keep_alive * 1000,
        # Pings find a caller that has vanished in mid-call. Callers may send their own.
        "keepalive_time_ms": settings.keep_alive * 1000,
        "keepalive_permit_without_calls": 1,
        "http2.min_ping_interval_without_data_ms": 1000,
    }
    return {name: min(int(value), _LARGEST_OPTION) for name, value in options.items()}


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not settings.ssl_certfile:
        return None
    key = (settings.ssl_keyfile or settings.ssl_certfile).read_bytes()
    authorities = settings.ssl_ca_certs.read_bytes() if settings.ssl_ca_certs else None
    return grpc.ssl_server_credentials(
        [(key, settings.ssl_certfile.read_bytes())], authorities, authorities is not None
    )
