"""The service: the one core that every protocol calls."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from tenserve.errors import (
    REASONS,
    AccessDenied,
    NotFound,
    ServiceError,
    Unavailable,
    as_service_error,
)
from tenserve.serving.access import Access, Permission
from tenserve.serving.budget import Budget
from tenserve.serving.calls import Caller
from tenserve.serving.model import ServedModel
from tenserve.serving.repository.repository import Repository
from tenserve.serving.request import Core, Request
from tenserve.serving.scheduling.compute_lane import Computation, ComputeLane
from tenserve.serving.scheduling.dispatcher import Dispatcher
from tenserve.serving.scheduling.policy import Capacity
from tenserve.settings import Settings
from tenserve_engine import available_threads

if TYPE_CHECKING:
    from tenserve.serving.tracing import Tracer

T = TypeVar("T")

_log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02


class Service:
    """Access, admission, the byte budget, statistics and the lifecycle. It knows no protocol."""

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError` if a path is missing or holds no model."""
        self.settings = settings
        self.access = Access(settings)
        self.budget = Budget(settings.max_pending_bytes)
        self.repository = Repository(settings)
        self.catalog = self.repository.catalog
        self.refusals = Counter(dict.fromkeys(REASONS, 0))
        """The error replies of all routes, by reason."""
        self.started = False
        self.stopping = False
        """Whether readiness is off for good. Requests are still admitted until `stop`."""

        capacity = Capacity(settings.threads or available_threads(), settings.max_run_memory)
        self._core = Core(self.repository, Dispatcher(capacity), self.access, set(), _tracer())
        self._computations = ComputeLane()
        self._draining = False

    @property
    def requests_in_flight(self) -> int:
        return len(self._core.in_flight)

    @property
    def busy(self) -> bool:
        """Whether a thread is still loading or running a model."""
        return self.repository.busy or self._core.dispatcher.busy

    async def start(self) -> None:
        """Load the models. Raises `SetupError` if none loads and none can come later."""
        if not self.started:
            self.started = True
            await self.repository.start()

    async def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Admit no more, and give what was admitted the grace period, or until `hurry()`."""
        self.stopping = self._draining = True
        self.repository.stop_watching()
        end = time.monotonic() + self.settings.grace_period
        # Bytes are still held while a reply is being sent.
        while (self._core.in_flight or self.budget.held) and time.monotonic() < end and not hurry():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for request in self._core.in_flight:
            request.abort(Unavailable("the server shut down before it could answer"))
        self._core.dispatcher.close()
        self.repository.close()
        if self._core.tracer:
            await self._core.tracer.close()

    def check_ready(self) -> None:
        """Raise `Unavailable` unless the server should be sent work."""
        if self.stopping:
            raise _shutting_down()
        if not self.repository.loaded:
            raise Unavailable("the models are still loading")
        if self.settings.strict_readiness and self.catalog.has_failures():
            raise Unavailable("a model has failed to load; the repository's index says why")

    def check_model_ready(self, name: str, version: str | None) -> None:
        """Raise unless a model should be sent work."""
        if self.stopping:
            raise _shutting_down()
        try:
            self.catalog.find(name, version)
        except NotFound:
            # Anyone may ask this, and the reason may name files.
            raise NotFound(f"model {name!r:.200} is not served") from None

    def request(self, name: str, version: str | None, caller: Caller) -> Request:
        """A request for a model, to enter with `async with`."""
        if self._draining:
            raise _shutting_down()
        return Request(self._core, name, version, caller)

    @asynccontextmanager
    async def lease(self, name: str, version: str | None) -> AsyncIterator[ServedModel]:
        """A model to inspect, which stays open in the context even if it is unloaded."""
        model = await self.repository.lease(name, version)
        try:
            yield model
        finally:
            model.release()

    async def compute(self, function: Callable[[], T]) -> T:
        """Call a function on one of the service's threads, for a request that has no model yet."""
        computation = Computation(function)
        self._computations.offer(computation)
        self._core.dispatcher.wake(self._computations)
        try:
            await computation.settled
            if computation.error:
                raise computation.error
        finally:
            self._computations.withdraw(computation)
            computation.error = None
        return computation.result

    async def load(self, name: str, version: str | None, caller: Caller) -> None:
        self._check_control(caller)
        await self.repository.load(name, version)

    async def unload(self, name: str, version: str | None, caller: Caller) -> None:
        self._check_control(caller)
        await self.repository.unload(name, version)

    def refusal(self, cause: Exception, request_id: str) -> ServiceError:
        """The error to reply with. It is counted, and logged if the server is at fault."""
        error = as_service_error(cause)
        if error is not cause or error.reason == ServiceError.reason:
            trace = None if error is cause else cause
            text = str(cause) or type(cause).__name__
            _log.error("%s", text, exc_info=trace, extra={"request_id": request_id})
        # A lone surrogate, quoted from the request, has no form in any protocol.
        error.args = (str(error).encode(errors="backslashreplace").decode(),)
        # Its frames hold the request's tensors, which should not wait for the cycle collector.
        cause.__traceback__ = cause.__context__ = None
        self.refusals[error.reason] += 1
        return error

    def _check_control(self, caller: Caller) -> None:
        self.access.require(caller, Permission.ADMIN, "loading or unloading a model")
        if reason := self.settings.frozen_reason:
            raise AccessDenied(f"models cannot be loaded or unloaded here: {reason}")


def _tracer() -> "Tracer | None":
    """A tracer, if OpenTelemetry's variables name an endpoint and do not turn traces off."""
    setting = os.environ.get
    endpoint = setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or setting(
        "OTEL_EXPORTER_OTLP_ENDPOINT"
    )
    if (
        not endpoint
        or setting("OTEL_SDK_DISABLED", "").lower() == "true"
        or setting("OTEL_TRACES_EXPORTER", "").lower() == "none"
    ):
        return None
    # A platform may set the variables for every container, so they must not stop the server.
    try:
        from tenserve.serving.tracing import Tracer

        return Tracer()
    except ImportError:
        _log.warning("no traces are sent; they need the extra: pip install 'tenserve[otel]'")
    except ValueError as error:
        _log.warning("no traces are sent: %s", error)
    return None


def _shutting_down() -> Unavailable:
    return Unavailable("the server is shutting down")
