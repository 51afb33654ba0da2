"""The server's process: live at once, ready after loading, and drained at a signal."""

import asyncio
import ctypes
import logging
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import uvloop

from tenserve.errors import SetupError, Unavailable
from tenserve.http.server import HttpListener
from tenserve.serving.access import is_loopback
from tenserve.serving.service import Service

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# macOS reports no hard limit on open files, and then refuses more than this.
_MOST_FILES_ON_MACOS = 10_240
_M_ARENA_MAX = -8


class Listener(Protocol):
    """A protocol's port."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Stop listening, once the service has drained. Until then callers get a refusal."""


def run_host(service: Service) -> None:
    """Serve until SIGTERM or SIGINT. Raises `SetupError` if the server cannot start."""
    _raise_file_limit()
    _share_one_heap()
    uvloop.run(_serve(service))


async def _serve(service: Service) -> None:
    listeners: list[Listener] = [HttpListener(service)]
    if service.settings.grpc_port is not None:
        try:
            from tenserve.grpc.server import GrpcListener
        except ModuleNotFoundError:
            raise SetupError("--grpc-port needs the extra: pip install 'tenserve[grpc]'") from None
        # It opens first, so that whoever finds HTTP ready finds gRPC ready too.
        listeners.insert(0, GrpcListener(service))
    await _Host(service, listeners).run()


class _Host:
    def __init__(self, service: Service, listeners: Sequence[Listener]) -> None:
        self._service, self._listeners = service, listeners
        self._ending = asyncio.Event()
        self._hurried = False
        self._failure: Exception | None = None

    async def run(self) -> None:
        service, settings = self._service, self._service.settings
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        loading = asyncio.create_task(self._load())
        for listener in self._listeners:
            await listener.open()
        if not is_loopback(settings.host) and not settings.api_key:
            _log.warning("anyone who can reach this port can run the models; consider --api-key")

        await self._ending.wait()
        if not self._failure:
            _log.info("stopping, with %d requests in flight", service.requests_in_flight)
            end = time.monotonic() + settings.shutdown_delay
            while time.monotonic() < end and not self._hurried:
                await asyncio.sleep(_POLL_SECONDS)
        loading.cancel()
        await service.stop(hurry=lambda: self._hurried)
        await asyncio.gather(*(listener.close() for listener in self._listeners))
        if self._failure:
            raise self._failure

    async def _load(self) -> None:
        try:
            await self._service.start()
        except Exception as error:
            self._failure = error
            self._ending.set()
            return
        try:
            self._service.check_ready()
        except Unavailable as reason:
            _log.error("not ready: %s", reason)
        else:
            _log.info("ready")

    def _on_signal(self, number: int) -> None:
        self._hurried |= self._ending.is_set() and number == signal.SIGINT
        self._service.stopping = True
        self._ending.set()


def _raise_file_limit() -> None:
    """Allow as many open files as the system does, since each connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES_ON_MACOS if hard == resource.RLIM_INFINITY else hard
    if wanted > soft:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            _log.debug("raised the limit on open files from %d to %d", soft, wanted)


def _share_one_heap() -> None:
    """Make glibc use one heap. With one for each thread, freed memory is not reused by others."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
