"""One gRPC request as handlers see it, and as the service's `Caller`."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc
from google.protobuf.message import DecodeError

from tenserve.errors import CallerGone, DeadlineExceeded, InvalidRequest, ServiceError, SlowSender
from tenserve.protocol.headers import credentials, is_local, request_id
from tenserve.serving.budget import Hold
from tenserve.serving.service import Service
from tenserve.wire.status import status_of

_log = logging.getLogger(__name__)

# Protobuf spends about this much on each byte of a message, which may be a whole number or string.
_PARSED_BYTES = 8
_SMALL_MESSAGE = 2**14
# Clients drop a reply whose metadata passes 8 KiB, and each byte of this may be sent as three.
_LONGEST_DETAILS = 2000
# A client's timer ends before ours: it began earlier, and the time that it sent was rounded up.
_DEADLINE_SLACK_SECONDS, _DEADLINE_SLACK_SHARE = 0.02, 0.02


class Rpc:
    """A call or, on a stream, one of its messages."""

    def __init__(self, service: Service, method: str, context: grpc.aio.ServicerContext) -> None:
        self._service, self.method, self.context = service, method, context
        self.arrived = time.monotonic()
        remaining = context.time_remaining()
        self.timeout: float = math.inf if remaining is None else remaining
        self.hold = Hold(service.budget)
        self.headers: dict[bytes, bytes] = {
            key.encode(): value.encode(errors="replace")
            for key, value in context.invocation_metadata()
            if isinstance(value, str)
        }
        self.id = request_id(self.headers).decode()
        self.model_version: str | None = None
        self.may_have_advanced = False
        """Whether the request failed after it may have changed a sequence's state."""
        self.status = "OK"

    @property
    def operation(self) -> str:
        return self.method

    def span_attributes(self, error: ServiceError | None) -> dict[str, str | int]:
        return {
            "rpc.system.name": "grpc",
            "rpc.method": self.method,
            "rpc.status_code": self._status_of(error) if error else "OK",
            "tenserve.request.id": self.id,
        }

    def credentials(self) -> Iterator[bytes]:
        return credentials(self.headers)

    def is_local(self) -> bool:
        address = urlsplit(f"//{unquote(self.context.peer().partition(':')[2])}").hostname
        return address is not None and is_local(address, self.headers)

    def hang_up(self) -> asyncio.Future[None]:
        """A future that is never done, since grpcio cancels the handler at a hang-up."""
        return asyncio.get_running_loop().create_future()

    def cancellation(self) -> ServiceError:
        """Why grpcio has cancelled the handler."""
        elapsed = time.monotonic() - self.arrived
        if elapsed >= self.timeout * (1 - _DEADLINE_SLACK_SHARE) - _DEADLINE_SLACK_SECONDS:
            return DeadlineExceeded("the call's deadline passed before it was answered")
        return CallerGone("the caller hung up")

    async def read(self) -> bytes:
        """The call's one message."""
        try:
            async with asyncio.timeout(limit := self._service.settings.read_timeout):
                data = await self.context.read()
        except TimeoutError:
            raise SlowSender(f"the message did not arrive in {limit:g} s") from None
        if not isinstance(data, bytes):
            # grpcio has answered by itself if the message was too large.
            raise InvalidRequest("the call has no message within the size limit")
        return data

    def parse(self, message: Any, data: bytes) -> Any:
        if len(data) > _SMALL_MESSAGE:
            self.hold.reserve_decoded(_PARSED_BYTES * len(data))
        try:
            return message.FromString(data)
        except DecodeError as error:
            raise malformed(error) from None

    def refusal(self, cause: Exception) -> str:
        """Count an error and note its status. Returns the text for the caller."""
        error = self._service.refusal(cause, self.id)
        self.status = self._status_of(error)
        return str(error).encode()[:_LONGEST_DETAILS].decode(errors="ignore")

    def end_call(self, details: str) -> None:
        """Make the noted status that of the whole call."""
        self.context.set_code(grpc.StatusCode[self.status])
        self.context.set_details(details)
        self.context.set_trailing_metadata((("x-request-id", self.id),))

    def close(self, _: object = None) -> None:
        """Free the request's bytes and log it, once its reply has been sent or never will be."""
        self.hold.close()
        if self._service.settings.access_log:
            milliseconds = round((time.monotonic() - self.arrived) * 1000, 2)
            fields = {"path": f"/{self.method}", "status": self.status, "ms": milliseconds}
            extra = fields | {"method": "gRPC", "request_id": self.id}
            _log.info("gRPC %(path)s %(status)s %(ms)g ms", fields, extra=extra)

    def _status_of(self, error: ServiceError) -> str:
        status = status_of(error).grpc
        # Clients retry UNAVAILABLE by themselves, which would repeat the step.
        return "ABORTED" if status == "UNAVAILABLE" and self.may_have_advanced else status


def malformed(error: DecodeError) -> InvalidRequest:
    return InvalidRequest(f"the message is not valid protobuf: {error}")
