"""What a protocol hands to the service, and what it gets back."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from tenserve.errors import ServiceError
from tenserve.serving.budget import Hold
from tenserve_engine import RunResult


class Caller(Protocol):
    """The sender of one request, as its protocol sees it."""

    arrived: float
    """When the request began, on the clock of `time.monotonic`."""
    hold: Hold
    """The request's bytes. The protocol closes it once the reply has been sent."""
    model_version: str | None
    """The version that answers, which the service sets for the protocol to report."""
    headers: dict[bytes, bytes]
    """Its headers or metadata, by names in lower case."""

    @property
    def operation(self) -> str:
        """The route or method that it called, as the name of a span."""

    def span_attributes(self, error: ServiceError | None) -> dict[str, str | int]:
        """The request and its outcome, by OpenTelemetry's conventions for the protocol."""

    def credentials(self) -> Iterable[bytes]:
        """The API keys that the request presents."""

    def is_local(self) -> bool:
        """Whether the request came straight from this machine, and not through a proxy."""

    def hang_up(self) -> asyncio.Future[None]:
        """A future that is done once the caller has stopped waiting for the reply."""


class SequenceStep(NamedTuple):
    """A call's place in a sequence, whose state the server keeps."""

    id: int | str
    start: bool
    end: bool


class Call(Struct):
    """One run of a model that a caller asks for."""

    inputs: dict[str, Any]
    outputs: frozenset[str] = frozenset()
    """The values to return; by default, all of the model's outputs."""
    profile: bool = False
    trace_nan: bool = False
    is_large: bool = False
    """Whether it may be slow whatever its shapes, which do not show the length of a text."""


class Answer(Struct, frozen=True):
    """The result of a call."""

    values: RunResult
    size: int
    """Roughly the bytes in the values. They stay reserved until the request releases them."""
    seconds: float
    """The time of the runs that computed it."""
